//! Ranks that dial each other at the same moment.

use std::sync::Barrier;

use futures::executor::block_on;
use futures::future::try_join_all;
use rma_async::{ProgressMode, Result, World};

use crate::support::processes::alone;

async fn greet_everyone(world: World) -> Result<()> {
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
