//! Ranks that dial each other at the same moment.

use std::sync::Barrier;

use futures::executor::block_on;
use futures::future::try_join_all;
use rma_async::{ProgressMode, Result, World};

use crate::support::processes::alone;

pub async fn greet_everyone(world: World) -> Result<()> {
    let peers = (0..world.size()).map(|rank| world.peer(rank)).collect::<Result<Vec<_>>>()?;
    try_join_all(peers.iter().map(|peer| peer.send_value(1, [world.rank(), peer.rank()]))).await?;
    for peer in &peers {
        assert_eq!(peer.recv_value::<[usize; 2]>(1).await?, [peer.rank(), world.rank()]);
    }
    world.close().await
}

#[test]
fn ranks_that_all_make_first_contact_at_once_connect() {
    const RANKS: usize = 4;
    alone(|| {
        for mode in [ProgressMode::Adaptive, ProgressMode::Interrupt].repeat(50) {
            let start = &Barrier::new(RANKS);
            std::thread::scope(|scope| {
                for world in World::builder().progress_mode(mode).local(RANKS).unwrap() {
                    scope.spawn(move || {
                        start.wait();
                        block_on(greet_everyone(world)).unwrap();
                    });
                }
            });
        }
    });
}

#[test]
fn a_third_rank_that_is_told_of_a_put_sees_it() {
    use crate::support::attach_sent;
    crate::support::processes::job(3, async |world| {
        let (rank, region) = (world.rank(), world.expose(world.buf::<u64>(1 << 16)?)?);
        if rank == 1 {
            world.peer(0)?.send_value(1, region.token()).await?;
            world.peer(2)?.send_value(1, region.token()).await?;
            return world.close().await;
        }
        let (remote, partner) =
            (attach_sent::<u64>(&world.peer(1)?, 1).await?, world.peer(2 - rank)?);
        for round in 1..200 {
            let len = [1, 500, 1 << 16][round as usize % 3];
            if rank as u64 == round % 2 * 2 {
                remote.put(0, world.buf_from(&vec![round; len])?).await?;
                partner.send_value(2, 0u8).await?;
            } else {
                partner.recv_value::<u8>(2).await?;
                assert_eq!(remote.get_value(len - 1).await?, round);
            }
        }
        world.close().await
    });
}
