//! One of every operation between two ranks, through the public API, with the data checked.

use std::error::Error;

use rma_async::window::{Locks, Window};
use rma_async::{Layout, Peer, Reduction, Token, World};

/// In words. That is above every inject size, the largest eager limit, and the size of a stripe.
const LARGE: usize = 1 << 17;
const PAGE: usize = LARGE / 8;
/// Enough for the exercises and the timings of a rank. A heap or a quota that is too small for those may suit the user's job.
pub const HEAP: usize = 256 << 20;
const MESSAGES: [(&str, usize); 2] = [("a small message", 2), ("a large message", LARGE)];

const MESSAGE: u64 = 1;
const NOTICE: u64 = 2;
const TOKEN: u64 = 3;
const VERDICT: u64 = 4;

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

pub async fn as_origin(world: &World, peer: &Peer) -> Outcome {
    let words = pattern(world.rank(), LARGE);
    let theirs = during("an allocation", peer.alloc::<u64>(LARGE)).await?;
    during("a put", theirs.put_notify(0, world.buf_from(&words)?, NOTICE)).await?;
    let back = during("a get", theirs.get(0, world.buf(LARGE)?)).await?;
    check("a put and a get", back[..] == words)?;

    during("an accumulate", theirs.accumulate(0, back, Reduction::SUM)).await?;
    let (every_other, half) = (Layout::strided(1, &[(LARGE / 2, 2)])?, world.buf(LARGE / 2)?);
    let half = during("a strided get", theirs.select(&every_other).get(0, half)).await?;
    check(
        "an accumulate and a strided get",
        half.iter().copied().eq(words.iter().step_by(2).map(|it| 2 * it)),
    )?;

    during("a small put", theirs.put_value(0, 40)).await?;
    let before = during("an atomic", theirs.fetch_add(0, 2)).await?;
    let mut batch = peer.batch();
    let after = batch.load(&theirs, 0)?;
    let after = during("a batch", batch.finish()).await?.value(after)?;
    check("an atomic and a batch", (before, after) == (40, 42))?;

    let token: Token<u64> = during("a small message", peer.recv_value(TOKEN)).await?;
    let pages = during("attaching pages", peer.attach(token)).await?;
    let pages = during("a get of pages", pages.get(0, world.buf(LARGE)?)).await?;
    check("a get of pages", pages[..] == pattern(peer.rank(), LARGE))?;

    for (step, len) in MESSAGES {
        during(step, peer.send(MESSAGE, world.buf_from(&words[..len])?)).await?;
    }
    match &during("a small message", peer.recv::<u8>(VERDICT)).await?[..] {
        [] => Ok(()),
        complaint => Err(format!("at its target, {}", String::from_utf8_lossy(complaint)).into()),
    }
}

/// Tells the origin how it went.
pub async fn as_target(world: &World, peer: &Peer) -> Outcome {
    let complaint = serve(world, peer).await.err().map(|error| error.to_string());
    during("a small message", peer.send_slice(VERDICT, complaint.unwrap_or_default().as_bytes()))
        .await
}

async fn serve(world: &World, peer: &Peer) -> Outcome {
    let pool =
        world.endpoint().pool(vec![0u64; 2 * LARGE], PAGE).map_err(rma_async::Error::from)?;
    let (mut pages, words) =
        (pool.take((0..pool.len()).rev().step_by(2))?, pattern(world.rank(), LARGE));
    pages.iter_mut().zip(words.chunks(PAGE)).for_each(|(page, words)| page.copy_from_slice(words));
    let region = world.expose(pages).map_err(rma_async::Error::from)?;
    during("a small message", peer.send_value(TOKEN, region.token())).await?;
    during("a notification", peer.notified(NOTICE)).await?;
    let mut messages = Vec::new();
    for (step, len) in MESSAGES {
        messages.push((
            step,
            during(step, peer.recv::<u64>(MESSAGE)).await?[..] == pattern(peer.rank(), len),
        ));
    }
    during("a revoke", region.revoke()).await?;
    messages.into_iter().try_for_each(|(step, is_right)| check(step, is_right))
}

/// Every rank calls this.
pub async fn as_member(world: &World) -> Outcome {
    let (rank, size) = (world.rank(), world.size());
    let sums = during(
        "an allreduce",
        world.allreduce(world.buf_from(&pattern(rank, LARGE))?, Reduction::SUM),
    )
    .await?;
    let ranks = (0..size as u64).sum::<u64>();
    let is_summed =
        sums.iter().copied().eq(pattern(0, LARGE).iter().map(|it| it * size as u64 + ranks));
    let heard = during("a broadcast", world.broadcast_value(size - 1, rank)).await?;

    let window = during("making a window", Window::<u64, Locks>::allocate(world, 1)).await?;
    let lock = during("a lock", window.lock((rank + 1) % size)).await?;
    during("a put under a lock", lock.put_value(0, rank as u64)).await?;
    during("a lock", lock.unlock()).await?;
    let part = during("freeing a window", window.free()).await?;
    check("an allreduce", is_summed)?;
    check("a broadcast", heard == size - 1)?;
    check("a put under a lock", part[0] as usize == (rank + size - 1) % size)
}

/// No word is at two places, or at the same place for two ranks.
fn pattern(rank: usize, len: usize) -> Vec<u64> {
    (0..len as u64).map(|index| index * 0x0101_0101 + rank as u64).collect()
}

pub async fn during<T, E: Into<rma_async::Error>>(
    step: &str,
    operation: impl Future<Output = Result<T, E>>,
) -> Outcome<T> {
    operation.await.map_err(|error| format!("{step} failed: {}", error.into()).into())
}

fn check(step: &str, is_right: bool) -> Outcome {
    if is_right { Ok(()) } else { Err(format!("{step} gave the wrong bytes").into()) }
}

/// `RMA_PROGRESS_PLACE` may ask for one.
pub fn runtime() -> Result<tokio::runtime::Runtime, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| format!("cannot start a runtime: {error}; check `ulimit -n`"))
}
