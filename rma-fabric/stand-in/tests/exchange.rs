//! What a client that keeps the rules sees.
#![allow(unsafe_code)]

mod client;

use client::*;
use rma_fabric_sys::*;

const IMITATIONS: [&str; 3] = ["efa", "cxi", "tiny"];

fn exchange(provider: &str) {
    let (origin, target) = Node::pair(provider);
    let [ones, twos] = [1, 2].map(|byte| origin.region(byte));
    let [inbox, window] = [3, 4].map(|byte| target.region(byte));
    assert!(origin.finish(&target, || origin.rma(FI_READ, twos, window.remote)) && twos.is_all(4));
    assert!(origin.finish(&target, || origin.rma(FI_WRITE, ones, window.remote)));
    assert!(window.is_all(1));
    assert_eq!(target.receive(inbox, context()), 0);
    assert!(origin.finish(&target, || origin.send(ones)));
    assert!(target.finish(&origin, || 0) && inbox.is_all(1));
    assert_eq!([ones, twos, inbox, window].map(|region| close(region.mr)), [0; 4]);
    assert_eq!([origin.close(), target.close()], [[0; 5]; 2]);
}

#[test]
fn data_moves_on_every_imitation() {
    let _watchdog = watchdog();
    IMITATIONS.into_iter().for_each(exchange);
}

#[test]
fn hints_must_offer_the_modes() {
    let _watchdog = watchdog();
    let none = Err(FI_ENODATA as i32);
    assert_eq!(find("efa", 0, EVERY_MR_MODE), none);
    assert_eq!(find("cxi", 0, EVERY_MR_MODE & !FI_MR_ENDPOINT), none);
    assert_eq!(find("tiny", 0, 0), none);
    assert_eq!(find("other", FI_CONTEXT2, EVERY_MR_MODE), none);
    assert!(find("", 0, EVERY_MR_MODE).is_ok());
}

#[test]
fn a_bad_range_fails_what_follows_it() {
    let _watchdog = watchdog();
    for (origin, target) in IMITATIONS.map(Node::pair) {
        let (local, remote) = (origin.region(1), target.region(2).remote);
        let beyond = fi_rma_iov { addr: remote.addr + 1, ..remote };
        assert!(!origin.finish(&target, || origin.rma(FI_WRITE, local, beyond)));
        assert!(!origin.finish(&target, || origin.rma(FI_WRITE, local, remote)));
    }
}

#[test]
fn an_operation_to_a_closed_endpoint_fails() {
    let _watchdog = watchdog();
    for (origin, target) in IMITATIONS.map(Node::pair) {
        let local = origin.region(1);
        target.close();
        assert!(!origin.finish(&origin, || origin.send(local)));
    }
}

#[test]
fn cxi_refuses_a_taken_key_and_closing_out_of_order() {
    let _watchdog = watchdog();
    let node = Node::open_with("cxi", EVERY_MR_MODE & !FI_MR_PROV_KEY);
    let region = node.region(1);
    assert_eq!(node.register(0, 1, ANY_ACCESS, 1).err(), Some(FI_ENOKEY as i32));
    assert_eq!([close(node.ep), close(node.domain)], [-(FI_EBUSY as i32); 2]);
    close(region.mr);
    assert_eq!(node.close(), [0; 5]);
}

/// Of `rounds` messages to a sleeper, how many wake it.
fn wake_ups(provider: &str, rounds: usize) -> usize {
    let (origin, target) = Node::pair(provider);
    let inbox = target.region(0);
    let wakes = |_: &usize| {
        assert_eq!(target.receive(inbox, context()), 0);
        assert!(target.may_sleep() && !target.is_woken());
        assert_eq!(origin.inject(b"wake", 0), 0);
        let is_woken = target.is_woken();
        assert!(!target.may_sleep() && target.finish(&target, || 0));
        is_woken
    };
    (0..rounds).filter(wakes).count()
}

#[test]
fn only_cxi_loses_wake_ups_and_efa_has_none() {
    let _watchdog = watchdog();
    assert_eq!(wake_ups("tiny", 1000), 1000);
    assert!((900..1000).contains(&wake_ups("cxi", 1000)));
    assert_eq!(Node::open("efa").wait_fd, None);
}

#[test]
fn only_efa_reorders() {
    let _watchdog = watchdog();
    for provider in IMITATIONS {
        let (origin, target) = Node::pair(provider);
        let (first, second, window) = (origin.region(1), origin.region(2), target.region(3));
        let is_overtaken = |_| {
            while origin.rma(FI_WRITE, first, window.remote) == AGAIN {}
            assert!(origin.finish(&origin, || origin.rma(FI_WRITE, second, window.remote)));
            assert!(origin.finish(&origin, || 0));
            window.is_all(1)
        };
        assert_eq!((0..100).any(is_overtaken), provider == "efa");
    }
}

#[test]
fn the_real_tcp_providers_enforce_addresses_and_keys() {
    let _watchdog = watchdog();
    for provider in ["tcp", "tcp;ofi_rxm"] {
        exchange(provider);
        let offset = |remote| fi_rma_iov { addr: 0, ..remote };
        let requested_key = |remote| fi_rma_iov { key: 200, ..remote };
        for spoil in [offset, requested_key] {
            let (origin, target) = Node::pair(provider);
            let (local, window) = (origin.region(1), target.region(200));
            assert!(!origin.finish(&target, || origin.rma(FI_READ, local, spoil(window.remote))));
        }
    }
}
