//! Brings the ranks' logs to rank 0, also in a job that is broken.

use futures::future::join_all;
use rma_async::World;

use super::{Clock, GATHERED, Link, Log, REPORTED};
use crate::doctor::exercise::during;

const LOG: u64 = 11;
/// Room for a log in JSON, which has at most five errors.
const LOG_BYTES: usize = 12 << 10;

/// Rank 0 gets one log for each rank. A gather spares it a connection to each, and only if that fails does each send its own.
pub(super) async fn gather(world: &World, log: &Log, clock: Clock) -> Option<Vec<Log>> {
    let mut ours = serde_json::to_vec(log).expect("a log is plain data");
    ours.resize(LOG_BYTES, b' ');
    let gather = async {
        let all = during("a gather", world.gather(0, &ours)).await?;
        during("a barrier", world.barrier()).await.map(|()| all)
    };
    let gathered =
        if log.collectives.is_none() { clock.by(GATHERED, gather).await.ok() } else { None };
    if let Some(all) = gathered {
        let all = all?;
        let logs = all
            .chunks(LOG_BYTES)
            .enumerate()
            .map(|(rank, bytes)| read(world, rank, Ok(bytes), clock));
        return Some(join_all(logs).await);
    }
    let sent = clock
        .by(REPORTED, async { during("its report", world.peer(0)?.send_slice(LOG, &ours)).await });
    if world.rank() != 0 {
        // Rank 0 must live to report, and a launcher ends the job when a rank fails.
        if let Err(error) = sent.await {
            eprintln!(
                "rma: rank {} on host {} cannot reach rank 0: {error}",
                world.rank(),
                log.host
            );
        }
        return None;
    }
    let logs = join_all((0..world.size()).map(async |rank| {
        let message = clock
            .by(REPORTED, async { during("its report", world.peer(rank)?.recv::<u8>(LOG)).await })
            .await;
        read(world, rank, message.as_ref().map(|bytes| &bytes[..]), clock).await
    }));
    Some(futures::join!(logs, sent).0)
}

/// A rank whose log is missing has a link to rank 0 that has failed.
async fn read(world: &World, rank: usize, bytes: Result<&[u8], &String>, clock: Clock) -> Log {
    let log = bytes
        .map_err(String::clone)
        .and_then(|bytes| serde_json::from_slice(bytes).map_err(|error| error.to_string()));
    match log {
        Ok(log) => log,
        Err(error) => Log {
            host: clock
                .by(REPORTED + 1, during("a look-up", world.host_of(rank)))
                .await
                .unwrap_or_else(|_| format!("of rank {rank}")),
            links: vec![Link { to: 0, error: Some(error), ..Link::default() }],
            is_missing: true,
            ..Log::default()
        },
    }
}
