//! Times the links that work.

use std::time::{Duration, Instant};

use futures::future::try_join;
use rma_async::{Peer, World};

use super::{Clock, Link, TIMED};
use crate::doctor::exercise::{Outcome, during};

const LATENCY_TIME: Duration = Duration::from_millis(100);
const BANDWIDTH_TIME: Duration = Duration::from_millis(250);
const BLOCK: usize = 4 << 20;

/// While the ranks are `in_step`, all take the same kind of timing at once, so no latency is timed beside bulk data.
pub(super) async fn time(world: &World, links: &mut [Link], clock: Clock, mut in_step: bool) {
    for is_latency in [true, false] {
        for link in links.iter_mut() {
            in_step =
                in_step && clock.by(TIMED, during("a barrier", world.barrier())).await.is_ok();
            if link.error.is_none() {
                let timing = async {
                    let peer = world.peer(link.to)?;
                    match is_latency {
                        true => link.latency_us = Some(latency(&peer).await?),
                        false => link.gb_per_s = Some(bandwidth(world, &peer).await?),
                    }
                    Ok(())
                };
                link.error = clock.by(TIMED, timing).await.err();
            }
        }
    }
}

/// The median time of an 8-byte get.
async fn latency(peer: &Peer) -> Outcome<f64> {
    let word = during("an allocation", peer.alloc::<u64>(1)).await?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || (times.len() < 1000 && start.elapsed() < LATENCY_TIME) {
        let asked = Instant::now();
        during("a get", word.get_value(0)).await?;
        times.push(asked.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}

/// Of two large gets at a time. The first two register the memory, and are not counted.
async fn bandwidth(world: &World, peer: &Peer) -> Outcome<f64> {
    let block = during("an allocation", peer.alloc::<u8>(BLOCK)).await?;
    let get = |(one, other)| during("a get", try_join(block.get(0, one), block.get(0, other)));
    let mut buffers = get((world.buf(BLOCK)?, world.buf(BLOCK)?)).await?;
    let (start, mut bytes) = (Instant::now(), 0);
    while bytes == 0 || start.elapsed() < BANDWIDTH_TIME {
        buffers = get(buffers).await?;
        bytes += 2 * BLOCK;
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64() / 1e9)
}
