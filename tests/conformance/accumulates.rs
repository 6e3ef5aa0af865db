//! Accumulates against each other and against atomics, and small operations that share messages.

use futures::executor::block_on;
use futures::future::{FutureExt, try_join_all};

use crate::support::*;

promises! {
    threads_that_mix_accumulates_and_atomics_lose_nothing([3], |b| b.offload_threshold(100_000));
    coalesced_operations_each_get_their_own_result([2]);
    uncoalesced_operations_each_get_their_own_result([2], |b| b.coalescing(false));
}

/// The words behind one stripe lock.
const STRIPE: usize = (64 << 10) / 8;
const LEN: usize = 2 * STRIPE + 100;
const HOT: [usize; 4] = [0, STRIPE - 1, STRIPE, LEN - 1];
const ROUNDS: usize = 12;

/// Adds one to every element in each round, and more to the hot ones. Gives what it has found in the
/// first each time that it has added there with a reply.
async fn contend(world: World, remote: Remote<u64>, turn: usize) -> Result<Vec<u64>> {
    let (ones, sum, mut tickets) = (vec![1; LEN], Reduction::SUM, Vec::new());
    let (alternate, peer) = (Layout::strided(1, &[(LEN / 2, 2)])?, world.peer(remote.rank())?);
    for round in turn..turn + ROUNDS {
        let mut bulk = Vec::new();
        match round % 4 {
            0 => bulk.push(erased(remote.accumulate(0, world.buf_from(&ones)?, sum))),
            1 => bulk.push(erased(remote.accumulate_slice(0, &ones, sum))),
            2 => tickets.push(remote.get_accumulate(0, world.buf_from(&ones)?, sum).await?[0]),
            _ => {
                for offset in 0..2 {
                    let half = world.buf_from(&ones[..LEN / 2])?;
                    bulk.push(erased(remote.select(&alternate).accumulate(offset, half, sum)));
                }
            }
        }
        let (mut batch, mut replies, mut singles) = (peer.batch(), Vec::new(), Vec::new());
        for at in HOT.repeat(10) {
            batch.accumulate(&remote, at, &[1], sum)?;
            replies.push(batch.fetch_add(&remote, at, 1)?);
            singles.push(remote.fetch_add(at, 1));
        }
        batch.accumulate(&remote, 0, &ones, sum)?;
        let batched = batch.finish().await?;
        for reply in replies.into_iter().step_by(HOT.len()) {
            tickets.push(batched.value(reply)?);
        }
        tickets.extend(try_join_all(singles).await?.into_iter().step_by(HOT.len()));
        try_join_all(bulk).await?;
    }
    Ok(tickets)
}

/// In the mixed world the owner has one peer on its host and one on another.
async fn threads_that_mix_accumulates_and_atomics_lose_nothing(worlds: Vec<World>) -> Result<()> {
    let region = worlds[1].expose(worlds[1].buf::<u64>(LEN)?)?;
    let users = [1, 0, 1, 2].into_iter().zip(everyone(&worlds, &region).await?);
    let threads = users.enumerate().map(|(turn, (rank, remote))| {
        let world = worlds[rank].clone();
        std::thread::spawn(move || block_on(contend(world, remote, turn)))
    });
    let mut tickets = Vec::new();
    for thread in threads.collect::<Vec<_>>() {
        tickets.extend(thread.join().unwrap()?);
    }
    tickets.sort_unstable();
    assert!(tickets.is_sorted_by(|a, b| a < b), "two additions found the same value");
    for (at, &found) in region.revoke().await?.iter().enumerate() {
        assert_eq!(found as usize, 4 * ROUNDS * if HOT.contains(&at) { 32 } else { 2 }, "at {at}");
    }
    close(worlds).await
}

async fn coalesced_operations_each_get_their_own_result(worlds: Vec<World>) -> Result<()> {
    const EACH: usize = 280;
    const REVOKED: usize = 1;
    // Most are of a few words, and some of about the most that is coalesced.
    let len = |n: usize| if n % 31 == 30 { 127 + n % 3 } else { 1 + n % 3 };
    let words: usize = (0..EACH).map(len).sum();
    let mut models: Vec<Vec<u64>> = (1..4).map(|n| (n << 32..).take(words).collect()).collect();
    let (mut regions, mut remotes) = (Vec::new(), Vec::new());
    for model in &models {
        let (region, remote) = share(&worlds, worlds[1].buf_from(model)?).await?;
        regions.push(region);
        remotes.push(remote);
    }
    // The first round races with the revoke, so that the owner has to refuse parts of messages.
    let (mut doomed, mut revoke) = (Some(regions.remove(REVOKED)), None);
    let mut landed = Vec::new();
    for round in 0..2 {
        let (mut started, mut at) = (Vec::new(), 0);
        for n in 0..EACH {
            if n == EACH / 2 {
                revoke = doomed.take().map(Region::revoke);
            }
            for (index, (remote, model)) in remotes.iter().zip(&mut models).enumerate() {
                let place = &mut model[at..at + len(n)];
                let (old, new) = (place.to_vec(), vec![(3 * n + index) as u64; len(n)]);
                let (sum, buffer) = (Reduction::SUM, worlds[0].buf_from(&new)?);
                let (kind, none) = ((n + index + round) % 5, |()| Vec::new());
                let (operation, fetched) = match kind {
                    0 => (remote.put_slice(at, &new).map(move |r| r.map(none)).boxed(), 0),
                    1 => (remote.get_vec(at, len(n)).boxed(), len(n)),
                    2 => (remote.fetch_add(at, new[0]).map(|r| Ok(vec![r?])).boxed(), 1),
                    3 => (
                        remote.accumulate_slice(at, &new, sum).map(move |r| r.map(none)).boxed(),
                        0,
                    ),
                    _ => (
                        remote.get_accumulate(at, buffer, sum).map(|r| Ok(r?.to_vec())).boxed(),
                        len(n),
                    ),
                };
                match kind {
                    0 => place.copy_from_slice(&new),
                    1 => {}
                    2 => place[0] += new[0],
                    _ => place.iter_mut().for_each(|word| *word += new[0]),
                }
                started.push((operation, index, at, old[..fetched].to_vec(), place.to_vec()));
            }
            at += len(n);
        }
        for (operation, index, at, fetched, after) in started.into_iter().rev() {
            match operation.await {
                outcome if index == REVOKED && (round == 1 || outcome.is_err()) => {
                    blames(outcome, ErrorKind::Revoked, 1);
                }
                outcome => {
                    assert_eq!(outcome?, fetched, "at {at} of region {index}");
                    landed.extend((index == REVOKED).then_some((at, after)));
                }
            }
        }
        if let Some(revoke) = revoke.take() {
            let memory = revoke.await?;
            landed.iter().for_each(|(at, after)| assert_eq!(memory[*at..][..after.len()], *after));
        }
    }
    models.remove(REVOKED);
    for (region, model) in regions.into_iter().zip(models) {
        assert_eq!(*region.revoke().await?, model);
    }
    close(worlds).await
}

async fn uncoalesced_operations_each_get_their_own_result(worlds: Vec<World>) -> Result<()> {
    coalesced_operations_each_get_their_own_result(worlds).await
}
