//! Accumulates and atomics from one rank apply in the order of their calls.

use futures::future::try_join_all;
use rma_async::Signal;

use crate::support::*;

promises! {
    updates_of_any_sizes_apply_in_the_order_of_their_calls([1, 2, 3, 5, 8], |b| b.offload_threshold(32 << 10));
    a_fetch_sees_the_large_accumulate_before_it([1, 2]);
    updates_keep_their_order_when_their_task_moves_between_threads([2]);
    updates_that_wait_their_turn_fail_with_their_peer([2]);
}

const LEN: usize = 20_000;

/// Starts updates of every kind and size without awaiting any, and gives what they must leave. No two of them commute.
fn scramble(world: &World, remote: &Remote<u64>, random: &mut Random) -> Result<Vec<u64>> {
    let mut model = vec![0u64; remote.len()];
    for turn in 2..60 {
        let len = [1, 7, 128, 129, 3000, LEN / 2][random.below(6)];
        let at = random.below(3) * 5;
        let (how, apply): (_, fn(u64, u64) -> u64) = match random.below(3) {
            0 => (Reduction::REPLACE, |_, new| new),
            1 => (Reduction::PRODUCT, u64::wrapping_mul),
            _ => (Reduction::SUM, u64::wrapping_add),
        };
        let (data, mut step) = (vec![turn; len], 1);
        match random.below(6) {
            0 => drop(remote.accumulate(at, world.buf_from(&data)?, how)),
            1 => drop(remote.get_accumulate(at, world.buf_from(&data)?, how)),
            2 => drop(remote.accumulate_slice(at, &data, how)),
            3 => {
                step = 2;
                let layout = Layout::strided(1, &[(len - 1, 2)])?;
                drop(remote.select(&layout).accumulate_slice(at, &data[1..], how));
            }
            4 => {
                let mut batch = world.peer(remote.rank())?.batch();
                batch.accumulate(remote, at, &data, how)?;
                drop(batch.finish());
            }
            _ => {
                drop(remote.fetch_xor(at, turn));
                Signal::add(remote, at, 1).send()?;
                model[at] = (model[at] ^ turn).wrapping_add(1);
                continue;
            }
        }
        let reached = model[at..].iter_mut().step_by(step).take(len + 1 - step);
        reached.for_each(|element| *element = apply(*element, turn));
    }
    Ok(model)
}

async fn updates_of_any_sizes_apply_in_the_order_of_their_calls(worlds: Vec<World>) -> Result<()> {
    let owner = last(&worlds);
    let each = LEN + 10;
    let region = owner.expose(owner.buf::<u64>(worlds.len() * each)?)?;
    let pool = owner.endpoint().pool(vec![0u64; worlds.len() * each], each)?;
    let pages = owner.expose(pool.try_alloc(worlds.len())?)?;
    let ranks = worlds.iter().map(async |world| {
        for token in [region.token(), pages.token()] {
            let whole = world.peer(owner.rank())?.attach(token).await?;
            let remote = whole.slice(world.rank() * each..(world.rank() + 1) * each)?;
            let model = scramble(world, &remote, &mut Random(world.rank() as u64))?;
            remote.flush().await?;
            assert!(remote.get_vec(0, each).await? == model);
        }
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn a_fetch_sees_the_large_accumulate_before_it(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u64>(&worlds, LARGE).await?;
    for round in 1..4 {
        let large =
            remote.accumulate(0, worlds[0].buf_from(&vec![round; LARGE])?, Reduction::REPLACE);
        let (last, first) = (remote.fetch_add(LARGE - 1, 10), remote.load(0));
        assert_eq!((last.await?, first.await?), (round, round));
        large.await?;
        assert_eq!(remote.load(LARGE - 1).await?, round + 10);
    }
    close(worlds).await
}

async fn updates_keep_their_order_when_their_task_moves_between_threads(
    worlds: Vec<World>,
) -> Result<()> {
    let (_region, remote) = share_zeros::<u64>(&worlds, LEN).await?;
    for turn in 0..100 {
        let data = vec![turn; if turn % 2 == 0 { LEN } else { 1 }];
        let update = || drop(remote.accumulate_slice(LEN - data.len(), &data, Reduction::REPLACE));
        if turn % 2 == 0 { update() } else { std::thread::scope(|scope| _ = scope.spawn(update)) }
    }
    assert_eq!(remote.load(LEN - 1).await?, 99);
    close(worlds).await
}

async fn updates_that_wait_their_turn_fail_with_their_peer(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u64>(&worlds, LARGE).await?;
    let large = || Ok::<_, Error>(remote.accumulate(0, worlds[0].buf(LARGE)?, Reduction::SUM));
    let (first, cancelled, second, atomic) =
        (large()?, large()?.cancel(), large()?, remote.load(0));
    worlds[0].peer(1)?.disconnect();
    for outcome in [first.await, cancelled.await, second.await] {
        let buffer = outcome.or_else(|failed| failed.into_buffer().ok_or("no buffer"));
        assert_eq!(buffer.map(|buffer| buffer.len()), Ok(LARGE));
    }
    assert!(atomic.await.map_or_else(|error| error.kind() == ErrorKind::PeerLost, |old| old == 0));
    assert!(worlds[0].endpoint().pending().is_empty());
    Ok(())
}
