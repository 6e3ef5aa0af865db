//! Ranks on two hosts share memory within each, and use the network between them.

mod faults;
mod network;
mod rails;
mod tcp;

use futures::future::try_join_all;

use crate::programs::without_rxm;
use crate::support::attach_sent;
use crate::support::processes::Processes;
use network::{across_hosts, between_hosts};

#[test]
fn four_ranks_on_two_hosts_add_to_one_counter_and_lose_nothing() {
    const ADDS: u64 = 2000;
    let outcome = across_hosts(Processes::ranks(4), drop, async |world| {
        let (rank, counter) = (world.rank(), world.expose(world.buf::<u64>(1)?)?);
        let peers = (0..4).map(|rank| world.peer(rank)).collect::<Result<Vec<_>, _>>()?;
        try_join_all(peers.iter().map(|peer| peer.send_value(1, counter.token()))).await?;
        let counters = try_join_all(peers.iter().map(|peer| attach_sent::<u64>(peer, 1))).await?;

        assert_eq!(
            without_rxm(world.endpoint().transport_name()),
            format!("shm+{}", between_hosts())
        );
        for peer in peers.iter().filter(|peer| peer.rank() != rank) {
            let expected = if peer.rank() / 2 == rank / 2 { "shm" } else { between_hosts() };
            assert_eq!(peer.transport_name().as_deref().map(without_rxm), Some(expected));
        }

        // The owner's host adds far faster, so each rank goes on until all have done their share.
        let (mut seen, mut all_done) = (Vec::new(), None);
        world.barrier().await?;
        while all_done.as_mut().and_then(futures::FutureExt::now_or_never).transpose()?.is_none() {
            seen.push(counters[0].fetch_add(0, 1).await?);
            if seen.len() as u64 == ADDS {
                all_done = Some(world.barrier());
            }
            std::thread::yield_now();
        }
        let sent = peers[0].send_slice(2, &seen);
        if rank == 0 {
            let all = try_join_all(peers.iter().map(|peer| peer.recv::<u64>(2))).await?;
            let mut all: Vec<_> = all.iter().flat_map(|seen| seen.iter().copied()).collect();
            all.sort_unstable();
            let total = counters[0].load(0).await?;
            assert!(all.into_iter().eq(0..total), "each value below {total} is fetched once");
        }
        sent.await?;
        world.close().await
    });
    outcome.succeeds();
}
