//! What real providers and large jobs ask of the transport.

use rma_core::transport::Rdma;
use rustix::net::sockopt::tcp_keepidle;

use super::*;
use crate::ofi::pages::{expose, read};

fn open(provider: &str, rank: Rank) -> FabricTransport {
    open_on(
        provider,
        Membership { secret: SECRET, rank, size: 3, timeout: Duration::from_secs(10) },
    )
}

/// Whether a read of rank 0 succeeds.
fn can_read(both: &mut [FabricTransport; 2], remote: Locator) -> bool {
    let (deadline, mut is_posted) = (Instant::now() + Duration::from_secs(30), false);
    loop {
        assert!(Instant::now() < deadline, "the read never ended");
        is_posted = is_posted || read(&mut both[0], 1, remote, 8) == Post::InFlight;
        both[1].poll(&mut [0; MAX_FRAME], None);
        match both[0].poll(&mut [0; MAX_FRAME], None) {
            Some(Event::Completed { result, .. }) => return result.is_ok(),
            Some(Event::Lost { .. }) => return false,
            _ => both.iter_mut().for_each(|end| _ = end.service()),
        }
    }
}

#[test]
fn a_key_that_is_closed_reaches_nothing_on_the_providers_that_cache_keys() {
    for provider in ["cxi", "verbs"] {
        let mut both = [0, 1].map(|rank| open(provider, rank));
        connect(&mut both);
        let remote = expose(&mut both[1], 0, 8);
        assert!(can_read(&mut both, remote));
        both[1].deregister(0, remote);
        assert!(!can_read(&mut both, remote), "{provider}");
    }
}

#[test]
fn one_connection_probes_a_host_often_and_the_next_takes_over() {
    let mut all = [0, 1, 2].map(|rank| open("efa", rank));
    for peer in [1, 2] {
        let address = all[peer as usize].address();
        dial(&mut all[0], peer, address);
        events(&mut all, 2);
    }
    let pause = |ours: &mut FabricTransport, peer| {
        tcp_keepidle(ours.link(peer).socket.as_ref().unwrap()).unwrap().as_secs()
    };
    let often = pause(&mut all[0], 1);
    assert!(often <= 5 && pause(&mut all[0], 2) >= 120);
    all[1].disconnect(0);
    events(&mut all, 1);
    assert_eq!(pause(&mut all[0], 2), often);
}
