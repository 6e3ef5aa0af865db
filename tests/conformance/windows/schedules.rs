//! Seeded schedules on the simulator, with cancellations and deaths.
//!
//! All ranks share a thread, so a test sees who holds what at every moment. The data checks that too:
//! a holder that is alone writes two far ends of a part, and any holder must find them equal.

use std::cell::{Cell, RefCell};

use futures::future::join_all;
use rma_async::Simulation;
use rma_async::window::{Fence, Locks, Pscw, Window};

use crate::harness::{seeds, watch};
use crate::support::*;

const LEN: usize = 600;

/// Runs `check` on worlds of which two in three lose a rank, whose number it is given.
fn on_each_seed(
    count: u64,
    check: impl AsyncFn(&[World], u64, Option<usize>) -> Result<bool> + Copy + Send + 'static,
) {
    let finished = seeds(count).filter(|&seed| {
        watch(format!("seed {seed}"), async move || {
            let mut random = Random(seed);
            let ranks = 2 + random.below(4);
            let victim = (seed % 3 > 0).then(|| random.below(ranks));
            let simulation = Simulation::new(seed).mapped(seed % 2 == 1);
            let simulation = victim
                .into_iter()
                .fold(simulation, |it, victim| it.kill(victim, random.below(120) as u64));
            let worlds = World::builder().simulated(ranks, simulation)?;
            let has_finished = check(&worlds, seed, victim).await?;
            let closed = close_each(worlds).await;
            assert!(
                victim.is_some() || (has_finished && closed.iter().all(Result::is_ok)),
                "{closed:?}"
            );
            Ok(has_finished)
        })
    });
    let (finished, all) = (finished.count(), seeds(count).count());
    assert!(
        all < 30 || (all / 4..all * 9 / 10).contains(&finished),
        "{finished} of {all} ran to their end"
    );
}

/// Whether all succeeded. Survivors that did not must have failed because of the victim, or of a rank that gave up for that.
fn judge(outcomes: Vec<Result<()>>, victim: Option<usize>) -> bool {
    let survivors = outcomes.iter().enumerate().filter(|&(rank, _)| Some(rank) != victim);
    for error in survivors.filter_map(|(_, outcome)| outcome.as_ref().err()) {
        let is_explained = match error.kind() {
            ErrorKind::PeerLost => error.rank() == victim,
            // A holder whose operations on the victim have been cut off poisons its lock too.
            ErrorKind::Poisoned
            | ErrorKind::Revoked
            | ErrorKind::Closed
            | ErrorKind::PeerFailed => true,
            kind => kind == ErrorKind::Mismatch,
        };
        assert!(victim.is_some() && is_explained, "{error:?}");
    }
    outcomes.iter().all(Result::is_ok)
}

async fn pause(random: &mut Random) {
    for _ in 0..random.below(6) {
        tokio::task::yield_now().await;
    }
}

/// Who holds each part: the number of shared holders, or `None` for an exclusive one.
struct Holders(Vec<Cell<Option<usize>>>);

struct Inside<'a>(Vec<&'a Cell<Option<usize>>>);

impl Holders {
    fn enter(&self, parts: std::ops::Range<usize>, is_exclusive: bool) -> Inside<'_> {
        for part in &self.0[parts.clone()] {
            let others = part.get().expect("somebody holds it exclusively");
            assert!(!is_exclusive || others == 0, "{others} hold it already");
            part.set((!is_exclusive).then_some(others + 1));
        }
        Inside(self.0[parts].iter().collect())
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|part| part.set(Some(part.get().map_or(0, |count| count - 1))));
    }
}

async fn ends_of(part: &Remote<u64>) -> Result<u64> {
    let (first, last) = (part.get_value(0).await?, part.get_value(LEN - 1).await?);
    assert_eq!(first, last, "a writer is still at work");
    Ok(first)
}

/// One turn with a random lock, which may be cancelled. Tells which part it has added to, if any.
async fn use_a_lock(
    window: &Window<u64, Locks>,
    world: &World,
    holders: &Holders,
    random: &mut Random,
) -> Result<Option<usize>> {
    let (rank, patience) =
        (random.below(world.size()), [0, 1, 2, 9, usize::MAX, usize::MAX][random.below(6)]);
    match random.below(5) {
        0 => {
            let Some(lock) = patiently(window.lock_all(), patience).await? else { return Ok(None) };
            let _inside = holders.enter(0..world.size(), false);
            ends_of(&lock.target(rank).await?).await.map(|_| None)
        }
        1 => {
            let Some(lock) = patiently(window.lock_shared(rank), patience).await? else {
                return Ok(None);
            };
            let _inside = holders.enter(rank..rank + 1, false);
            ends_of(&lock).await.map(|_| None)
        }
        2 => {
            let Some(mut part) = patiently(window.lock_local(), patience).await? else {
                return Ok(None);
            };
            let (_inside, next) =
                (holders.enter(world.rank()..world.rank() + 1, true), part[0] + 1);
            for at in [0, LEN - 1] {
                assert_eq!(part[at] + 1, next);
                pause(random).await;
                part[at] += 1;
            }
            Ok(Some(world.rank()))
        }
        kind => {
            let lock = match kind {
                3 => patiently(window.lock(rank), patience).await?,
                _ => patiently(window.try_lock(rank), patience).await?.flatten(),
            };
            let Some(lock) = lock else { return Ok(None) };
            let inside = holders.enter(rank..rank + 1, true);
            let next = ends_of(&lock).await? + 1;
            drop(lock.put_slice(0, &[next; LEN]));
            pause(random).await;
            drop(inside);
            patiently(lock.unlock(), patience).await?;
            Ok(Some(rank))
        }
    }
}

/// Drops `future` after so many polls.
async fn patiently<T>(
    mut future: impl Future<Output = Result<T>> + Unpin,
    polls: usize,
) -> Result<Option<T>> {
    if polls == usize::MAX {
        future.await.map(Some)
    } else {
        poll_times(&mut future, polls).await.transpose()
    }
}

#[test]
fn locks_exclude_each_other_in_any_schedule() {
    on_each_seed(300, async |worlds, seed, victim| {
        let holders = Holders(vec![Cell::new(Some(0)); worlds.len()]);
        let added = RefCell::new(vec![0; worlds.len()]);
        let ranks = worlds.iter().map(async |world| {
            let window = Window::allocate(world, LEN).await?;
            let tasks = (0..3).map(async |task| {
                let mut random = Random(seed << 8 | (world.rank() * 3 + task) as u64);
                for _ in 0..10 {
                    let part = use_a_lock(&window, world, &holders, &mut random).await?;
                    part.inspect(|&part| added.borrow_mut()[part] += 1);
                    pause(&mut random).await;
                }
                Ok::<_, Error>(())
            });
            // None is dropped between two writes.
            join_all(tasks).await.into_iter().collect::<Result<()>>()?;
            let part = window.free().await?;
            // A rank that has failed may have written more than it has counted.
            assert!(
                victim.is_some() || [part[0], part[LEN - 1]] == [added.borrow()[world.rank()]; 2]
            );
            Ok(())
        });
        Ok(judge(join_all(ranks).await, victim))
    });
}

/// What the origins of round `round` leave in the part of `target`: each its own stretch, or nothing.
fn writes(seed: u64, round: u64, origin: usize, target: usize) -> bool {
    Random(seed << 16 | round << 8 | (origin * 8 + target) as u64).below(7).is_multiple_of(2)
}

/// Checks that the part has just the writes of this round, and that nothing lands while we hold it.
async fn check_part(part: &mut [u64], world: &World, seed: u64, round: u64, may_lack: bool) {
    for (origin, stretch) in part.chunks(LEN).enumerate() {
        let expected = if writes(seed, round, origin, world.rank()) { round } else { 0 };
        let is_right = stretch == [expected; LEN] || (may_lack && stretch == [0; LEN]);
        assert!(is_right, "rank {origin} has left {stretch:?} in round {round}");
    }
    part.fill(0);
    for _ in 0..Random(seed + round * world.rank() as u64).below(20) {
        step(std::slice::from_ref(world)).await;
    }
    assert!(part.iter().all(|&word| word == 0), "a put has landed outside its epoch");
}

/// Writes this rank's stretch with nobody awaiting it, and tries the handles of earlier epochs.
async fn write(
    part: Remote<u64>,
    world: &World,
    round: u64,
    stale: &mut Vec<Remote<u64>>,
) -> Result<()> {
    if let Some(old) = stale.iter().position(|old| old.rank() == part.rank()) {
        assert!(stale.swap_remove(old).put_value(0, u64::MAX).await.is_err());
    }
    drop(part.put(world.rank() * LEN, world.buf_from(&[round; LEN])?));
    stale.extend(round.is_multiple_of(2).then_some(part));
    Ok(())
}

#[test]
fn fence_epochs_are_isolated_in_any_schedule() {
    on_each_seed(200, async |worlds, seed, victim| {
        let ranks = worlds.iter().map(async |world| {
            let (mut random, mut stale) = (Random(seed << 8 | world.rank() as u64), Vec::new());
            let mut window = Window::<u64, Fence>::allocate(world, world.size() * LEN).await?;
            for round in 1..8 {
                let epoch = window.fence().await?;
                for target in (0..world.size()).filter(|&to| writes(seed, round, world.rank(), to))
                {
                    patiently(epoch.target(target), random.below(3)).await?;
                    write(epoch.target(target).await?, world, round, &mut stale).await?;
                }
                window = epoch.end().await?;
                check_part(&mut window, world, seed, round, false).await;
            }
            patiently(erased(window.free()), random.below(9)).await.map(drop)
        });
        Ok(judge(join_all(ranks).await, victim))
    });
}

#[test]
fn access_epochs_are_isolated_in_any_schedule() {
    on_each_seed(200, async |worlds, seed, victim| {
        let ranks = worlds.iter().map(async |world| {
            let (mut random, mut stale) = (Random(seed << 8 | world.rank() as u64), Vec::new());
            let mut window = Window::<u64, Pscw>::allocate(world, world.size() * LEN).await?;
            for round in 1..10 {
                let (all, rank) = (0..world.size(), world.rank());
                let targets = all.clone().filter(|&to| writes(seed, round, rank, to));
                let exposure =
                    window.post(all.filter(|&from| writes(seed, round, from, rank))).await?;
                let access =
                    match patiently(exposure.start(targets.clone()), random.below(9)).await? {
                        Some(access) => access,
                        None => exposure.start(targets.clone()).await?,
                    };
                for target in targets {
                    write(access.target(target).await?, world, round, &mut stale).await?;
                }
                patiently(access.complete(), random.below(3)).await?;
                window = exposure.wait().await?;
                // An origin that gives up drops its epoch, which completes it.
                check_part(&mut window, world, seed, round, victim.is_some()).await;
            }
            Ok(())
        });
        Ok(judge(join_all(ranks).await, victim))
    });
}
