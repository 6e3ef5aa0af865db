//! The `threads` kernel: 1 to 16 threads of rank 0 put to rank 1, under each policy for lanes.
//!
//! Each case has a world of its own. A thread does as `put-rate-unbatched` does, in slots of its own.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use rma_async::{LanePolicy, Remote, World};

use crate::Result;
use crate::kernels::rate::{DEPTH, Flight, check_slots};
use crate::timing::{ROUND_SECONDS, ROUNDS, median};

const POLICIES: [(&str, LanePolicy); 3] = [
    ("shared", LanePolicy::Shared),
    ("scalable", LanePolicy::Scalable),
    ("dedicated", LanePolicy::Dedicated),
];
const THREADS: [usize; 5] = [1, 2, 4, 8, 16];
/// Rounds that are not counted, in which lanes open and connect.
const WARM_UP: usize = 6;
/// Bytes between the slots of two threads. Without them, a core prefetches lines that the other is writing.
const GAP: usize = 4096;

/// A thread's puts so far, in cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

/// What the whole process holds, and so what the provider does too.
#[derive(Clone, Copy)]
struct Holdings {
    fds: usize,
    bytes: usize,
}

impl Holdings {
    fn now() -> Result<Self> {
        let statm = std::fs::read_to_string("/proc/self/statm")?;
        let pages: usize =
            statm.split(' ').nth(1).ok_or("/proc/self/statm is too short")?.parse()?;
        let fds = std::fs::read_dir("/proc/self/fd")?.count();
        Ok(Self { fds, bytes: pages * rustix::param::page_size() })
    }
}

/// Gives a line of JSON for each case on rank 0. It blocks.
pub fn measure(outer: &World, size: usize) -> Result<Vec<String>> {
    let (before, mut lines) = (Holdings::now()?, Vec::new());
    for (name, policy) in POLICIES {
        for threads in THREADS {
            let allgather = |ours: &[u8], all: &mut [u8]| {
                all.copy_from_slice(&block_on(outer.allgather(ours))?);
                Ok(())
            };
            let builder = World::builder().lane_policy(policy);
            let world = builder.init_with_allgather(outer.rank(), 2, allgather)?;
            lines.extend(case(&world, size, threads, before)?.map(|figures| {
                format!(r#"{{"kernel":"threads","size":{size},"policy":"{name}","threads":{threads},{figures}}}"#)
            }));
            block_on(world.close())?;
        }
    }
    Ok(lines)
}

fn case(world: &World, size: usize, threads: usize, before: Holdings) -> Result<Option<String>> {
    let span = size.saturating_mul(DEPTH);
    let stride = span.saturating_add(GAP);
    let ours = world.expose(world.buf::<u8>(stride.saturating_mul(threads))?)?;
    let token = block_on(world.broadcast_value(1, ours.token()))?;
    let counts: Vec<Count> = (0..threads).map(|_| Count::default()).collect();
    let mut figures = None;
    if world.rank() == 0 {
        let (target, is_over) = (block_on(world.peer(1)?.attach(token))?, AtomicBool::new(false));
        figures = Some(std::thread::scope(|scope| {
            let workers = counts.iter().enumerate().map(|(index, count)| {
                let (slots, is_over) =
                    (target.slice(index * stride..index * stride + span), &is_over);
                scope.spawn(move || block_on(work(world, slots?, count, is_over)))
            });
            let workers: Vec<_> = workers.collect();
            let figures =
                observe(world, &counts, before, || workers.iter().any(|w| w.is_finished()));
            is_over.store(true, Relaxed);
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().map_err(|_| "a thread panicked")?)?;
            figures
        })?);
    }
    let counts: Vec<u64> = counts.iter().map(|count| count.0.load(Relaxed)).collect();
    let counts = block_on(world.broadcast(0, world.buf_from(&counts)?))?;
    if world.rank() == 1 {
        let slots = block_on(ours.revoke())?;
        for (index, &count) in counts.iter().enumerate() {
            check_slots(world, &slots[index * stride..][..span], count)?;
        }
    }
    Ok(figures)
}

async fn work(world: &World, slots: Remote<u8>, count: &Count, is_over: &AtomicBool) -> Result<()> {
    let mut flight = Flight::new(world, slots.len() / DEPTH)?;
    while !is_over.load(Relaxed) {
        let done = count.0.load(Relaxed);
        flight.put(&slots, done).await?;
        count.0.store(done + DEPTH as u64, Relaxed);
    }
    Ok(())
}

fn observe(
    world: &World,
    counts: &[Count],
    before: Holdings,
    has_failed: impl Fn() -> bool,
) -> Result<String> {
    let counts = || counts.iter().map(|count| count.0.load(Relaxed));
    let round = || {
        let (start, first) = (Instant::now(), counts().sum::<u64>());
        std::thread::sleep(Duration::from_secs_f64(ROUND_SECONDS));
        // With large puts a round may be too short for any to end.
        while counts().sum::<u64>() == first && !has_failed() {
            std::thread::sleep(Duration::from_millis(1));
        }
        (counts().sum::<u64>() - first) as f64 / start.elapsed().as_secs_f64()
    };
    while counts().any(|count| count == 0) && !has_failed() {
        round();
    }
    let rate =
        median((0..WARM_UP + ROUNDS).map(|_| round()).collect::<Vec<_>>().split_off(WARM_UP));
    let (ours, all) = (world.endpoint().resources(), Holdings::now()?);
    let resources = [
        ("lanes", ours.lanes()),
        ("domains", ours.domains()),
        ("endpoints", ours.endpoints()),
        ("queues", ours.queues()),
        ("registrations", ours.registrations()),
        ("fds", ours.fds()),
        ("bytes", ours.bytes()),
        ("process_fds", all.fds.saturating_sub(before.fds)),
        ("process_bytes", all.bytes.saturating_sub(before.bytes)),
    ];
    let resources = resources.map(|(name, value)| format!(r#""{name}":{value}"#)).join(",");
    Ok(format!(r#""value":{rate:.0},"unit":"puts/s",{resources}"#))
}
