//! Barriers.

use futures::future::{join_all, try_join_all};

use crate::support::*;

promises! {
    nobody_passes_a_barrier_until_all_have_entered(1..=9);
    barriers_entered_together_or_awaited_late_still_count(1..=9);
    a_barrier_fails_on_every_rank_when_one_closes_instead(2..=9);
    a_barrier_fails_on_every_rank_when_one_aborts(2..=9);
    a_rank_that_passes_and_closes_fails_nobody(2..=9);
}

async fn nobody_passes_a_barrier_until_all_have_entered(worlds: Vec<World>) -> Result<()> {
    for late in [0, worlds.len() / 2] {
        let others = worlds.iter().filter(|world| world.rank() != late);
        let mut entered: Vec<_> = others.map(World::barrier).collect();
        for barrier in &mut entered {
            assert!(poll_times(barrier, 5).await.is_none());
        }
        entered.push(worlds[late].barrier());
        try_join_all(entered).await?;
    }
    close(worlds).await
}

async fn barriers_entered_together_or_awaited_late_still_count(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let mut entered = Vec::new();
        for round in 0..10 {
            match (round + world.rank()) % 3 {
                0 => world.barrier().await?,
                _ => entered.push(world.barrier()),
            }
        }
        world.barrier().await?;
        try_join_all(entered).await
    });
    try_join_all(ranks).await?;
    let mut extra = worlds[0].barrier();
    assert_eq!(poll_times(&mut extra, 5).await.is_some(), worlds.len() == 1);
    barrier(&worlds[1..]).await?;
    close(worlds).await
}

async fn barriers_fail(worlds: &[World], kind: ErrorKind, culprit: usize) {
    for _ in 0..2 {
        for outcome in join_all(worlds.iter().map(World::barrier)).await {
            blames(outcome, kind, culprit);
        }
    }
}

async fn a_barrier_fails_on_every_rank_when_one_closes_instead(
    mut worlds: Vec<World>,
) -> Result<()> {
    barrier(&worlds).await?;
    let closing = worlds.remove(1).close();
    barriers_fail(&worlds, ErrorKind::Closed, 1).await;
    futures::try_join!(closing, close(worlds)).map(drop)
}

async fn a_barrier_fails_on_every_rank_when_one_aborts(mut worlds: Vec<World>) -> Result<()> {
    barrier(&worlds).await?;
    worlds.remove(1).abort();
    barriers_fail(&worlds, ErrorKind::PeerLost, 1).await;
    for outcome in close_each(worlds).await {
        blames(outcome, ErrorKind::PeerLost, 1);
    }
    Ok(())
}

async fn a_rank_that_passes_and_closes_fails_nobody(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.into_iter().map(async |world| {
        world.barrier().await?;
        world.close().await
    });
    try_join_all(ranks).await.map(drop)
}
