//! Two hosts with two wires between them, on TCP and on libfabric's tcp.

use std::time::Instant;

use super::faults::{assert_in_time, meet, two_ranks};
use super::network::{Network, across_hosts};
use crate::support::other;
use crate::traffic::{LEN, assert_lost_saying, exchange_regions};

/// The bytes that this rank's host has received on each wire.
fn received() -> [usize; 2] {
    let table = std::fs::read_to_string("/proc/net/dev").unwrap();
    ["wire:", "second:"].map(|name| {
        table.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap().parse().unwrap()
    })
}

#[test]
fn a_get_uses_both_wires_and_one_that_fails_costs_the_peer_and_is_named() {
    let ranks = two_ranks().env("RMA_INTERFACE", "wire,second");
    let outcome = across_hosts(ranks, Network::add_second_wire, async |world| {
        let (_region, remote) = exchange_regions(&world).await?;
        let (peer, mut gets) = (other(&world), 0);
        assert_eq!(peer.interfaces(), ["wire", "second"]);
        while received().iter().any(|&bytes| bytes < 2 * LEN) {
            remote.get(0, world.buf(LEN)?).await?;
            gets += 1;
            assert!(gets < 100, "the wires have carried {:?} bytes", received());
        }
        world.barrier().await?;
        if world.rank() == 0 {
            Network::current().shell(0, "nft add rule inet test in iif second drop");
        }
        let start = Instant::now();
        let error = match world.rank() {
            0 => remote.get_vec(0, LEN).await.map(drop),
            _ => peer.closed().await,
        };
        assert_in_time(start);
        eprintln!("{error:?}");
        assert_lost_saying(error, &peer, "");
        meet(&world);
        Ok(())
    });
    outcome.succeeds();
    outcome.says("over second has failed");
}
