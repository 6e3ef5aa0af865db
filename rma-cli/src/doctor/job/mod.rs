//! Checks the whole job that a launcher has started: each rank exercises and times a few others, and rank 0 judges.

mod gathering;
pub mod text;
mod timing;
mod verdict;

use std::time::Duration;

use futures::future::{join, join_all};
use rma_async::{Peer, World};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::deadline;
use super::exercise::{self, HEAP, Outcome};
pub use verdict::Findings;

/// When each step must have ended, in seconds from the start. Joining takes at most 15 more.
const EXERCISED: u64 = 20;
const COLLECTED: u64 = 25;
const TIMED: u64 = 32;
const GATHERED: u64 = 35;
const REPORTED: u64 = 40;
const CLOSED: u64 = 42;

/// Says that an origin needs its target no more.
const FINISHED: u64 = 10;

/// What one rank has found.
#[derive(Default, Serialize, Deserialize)]
struct Log {
    host: String,
    links: Vec<Link>,
    collectives: Option<String>,
    /// The rank has not reported, and rank 0 has made this log in its place.
    is_missing: bool,
}

/// From the rank of the log to another.
#[derive(Default, Serialize, Deserialize)]
struct Link {
    to: usize,
    transport: String,
    interfaces: Vec<String>,
    latency_us: Option<f64>,
    gb_per_s: Option<f64>,
    error: Option<String>,
}

pub enum Part {
    /// The job has only this rank.
    Alone,
    /// Rank 0 reports.
    Silent,
    Reporter(Box<Findings>),
}

#[derive(Clone, Copy)]
struct Clock(Instant);

impl Clock {
    /// An error is cut short, so that a log has a bounded size.
    async fn by<T>(
        self,
        seconds: u64,
        work: impl Future<Output = Outcome<T>>,
    ) -> Result<T, String> {
        let outcome = timeout_at(self.0 + Duration::from_secs(seconds), work).await;
        let outcome = outcome
            .unwrap_or_else(|_| Err(format!("there was no answer within {seconds} s").into()));
        outcome.map_err(|error| {
            error.to_string().chars().filter(|c| !c.is_control()).take(400).collect()
        })
    }
}

/// Each rank is the origin for those that lie so far ahead. Whether the launcher fills each host or deals ranks out in turn,
/// that joins each host to two others or more, so a fault of one end can be told from a fault of the other.
fn strides(size: usize) -> Vec<usize> {
    let mut strides =
        if size <= 5 { (1..size).collect() } else { vec![1, size / 5 + 1, size / 3, size / 2] };
    strides.sort_unstable();
    strides.dedup();
    strides
}

pub fn check() -> Result<Part, String> {
    let runtime = exercise::runtime()?;
    let handle = runtime.handle().clone();
    let join = move || handle.block_on(World::builder().heap_limit(HEAP).peer_quota(HEAP).init());
    let world = deadline::within("joining the job", join)?.map_err(|error| error.to_string())?;
    runtime.block_on(async {
        let clock = Clock(Instant::now());
        let part = if world.size() == 1 {
            Part::Alone
        } else {
            let log = examine(&world, clock).await.map_err(|error| error.to_string())?;
            let logs = gathering::gather(&world, &log, clock).await;
            logs.map_or(Part::Silent, |logs| Part::Reporter(verdict::judge(&logs).into()))
        };
        // Whatever keeps this from succeeding has been found.
        _ = clock.by(CLOSED, exercise::during("closing", world.close())).await;
        Ok(part)
    })
}

async fn examine(world: &World, clock: Clock) -> Outcome<Log> {
    let (rank, size) = (world.rank(), world.size());
    let peers = |ahead: &dyn Fn(usize) -> usize| -> Result<Vec<Peer>, _> {
        strides(size).into_iter().map(|stride| world.peer((rank + ahead(stride)) % size)).collect()
    };
    let (targets, origins) = (peers(&|stride| stride)?, peers(&|stride| size - stride)?);
    let links = join_all(targets.iter().map(async |peer| Link {
        error: clock.by(EXERCISED, exercise::as_origin(world, peer)).await.err(),
        to: peer.rank(),
        transport: peer.transport_name().unwrap_or_default(),
        interfaces: peer.interfaces(),
        ..Link::default()
    }));
    // Each origin reports on its link.
    let served =
        join_all(origins.iter().map(|peer| clock.by(EXERCISED, exercise::as_target(world, peer))));
    let (mut links, served) = join(links, served).await;

    let collectives = clock.by(COLLECTED, exercise::as_member(world)).await.err();
    timing::time(world, &mut links, clock, collectives.is_none()).await;
    targets.iter().for_each(|peer| drop(peer.notify(FINISHED)));
    let reached = origins.iter().zip(served).filter(|(_, served)| served.is_ok());
    let heard = reached.map(|(peer, _)| {
        clock.by(TIMED, exercise::during("a notification", peer.notified(FINISHED)))
    });
    join_all(heard).await;
    Ok(Log { host: world.host_of(rank).await?, links, collectives, is_missing: false })
}
