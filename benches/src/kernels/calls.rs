//! Typed calls over a connection that the two ranks make. Rank 1 serves.

use std::time::{Duration, Instant};

use bytes::Bytes;
use rma_async::service::{Client, Server, Service, async_trait};
use rma_async::{Endpoint, Peer, World};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::{TOKEN, connect};
use crate::figure::{Figure, Percentiles};
use crate::timing::{ROUNDS, median};
use crate::{Result, singly};

const ROUND: Duration = Duration::from_millis(100);
const PACED_CALLS: usize = 2000;

#[derive(Serialize, Deserialize)]
struct Note {
    stamp: u64,
    body: Bytes,
}

struct Mirror;

#[async_trait]
impl Service for Mirror {
    type Request = Note;
    type Reply = Note;

    async fn call(&self, _: Peer, note: Note) -> Note {
        note
    }
}

type Caller = Client<Note, Note>;

/// How the client calls.
#[derive(Clone, Copy)]
pub enum Load {
    /// This many tasks, each with one call after another.
    Tasks(usize),
    /// One call in each such interval.
    Paced(Duration),
}

async fn call(client: &Caller, stamp: u64, size: usize) -> Result<()> {
    let reply = client.call(&Note { stamp, body: vec![stamp as u8; size].into() }).await?;
    let is_right = reply.stamp == stamp
        && reply.body.len() == size
        && reply.body.iter().all(|&byte| byte == stamp as u8);
    if is_right { Ok(()) } else { Err(format!("call {stamp} has a wrong reply").into()) }
}

/// Gives the nanoseconds for one call, and the time of each if `is_timed`.
async fn round(
    client: &Caller,
    tasks: usize,
    size: usize,
    is_timed: bool,
) -> Result<(f64, Vec<f64>)> {
    let (began, mut set) = (Instant::now(), JoinSet::new());
    for client in vec![client.clone(); tasks] {
        set.spawn(async move {
            let (mut stamp, mut times, mut last) = (0, Vec::new(), began.elapsed());
            while last < ROUND {
                call(&client, stamp, size).await?;
                let before = std::mem::replace(&mut last, began.elapsed());
                times.extend(is_timed.then(|| (last - before).as_nanos() as f64));
                stamp += 1;
            }
            Result::Ok((stamp, times))
        });
    }
    let ended = set.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    let (elapsed, calls) = (began.elapsed(), ended.iter().map(|it| it.0).sum::<u64>());
    Ok((elapsed.as_nanos() as f64 / calls as f64, ended.into_iter().flat_map(|it| it.1).collect()))
}

async fn run_client(client: &Caller, load: Load, size: usize) -> Result<Figure> {
    let (mut rounds, mut times) = (Vec::new(), Vec::new());
    match load {
        Load::Tasks(tasks) => {
            for _ in 0..ROUNDS {
                let (mean, each) = round(client, tasks, size, singly::is_wanted()).await?;
                rounds.push(mean);
                times.extend(each);
            }
        }
        Load::Paced(interval) => {
            let mut ticks = tokio::time::interval(interval);
            for stamp in 0..PACED_CALLS {
                ticks.tick().await;
                let start = Instant::now();
                call(client, stamp as u64, size).await?;
                rounds.push(start.elapsed().as_nanos() as f64);
            }
            times.extend(rounds.iter().filter(|_| singly::is_wanted()));
        }
    }
    let percentiles = (!times.is_empty()).then(|| Percentiles::new(times, 0.0));
    Ok(Figure { percentiles, ..Figure::ns(median(rounds)) })
}

fn cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

/// The figure of a paced load has the share of a core that the server has used.
pub async fn measure(world: &World, load: Load, size: usize) -> Result<Figure> {
    let (peer, other) = (connect(world, &Endpoint::new()?).await?, world.peer(1 - world.rank())?);
    if world.rank() == 1 {
        let (start, before) = (Instant::now(), cpu_time()?);
        Server::new(Mirror).serve_peer(peer).await?;
        let share = (cpu_time()? - before).div_duration_f64(start.elapsed());
        other.send_value(TOKEN, 100.0 * share).await?;
        return Ok(Figure::default());
    }
    let client = Caller::new(peer);
    let figure = run_client(&client, load, size).await?;
    client.peer().close().await?;
    let cpu_percent =
        Some(other.recv_value(TOKEN).await?).filter(|_| matches!(load, Load::Paced(_)));
    Ok(Figure { cpu_percent, ..figure })
}
