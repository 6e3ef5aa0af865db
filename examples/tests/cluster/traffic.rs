//! What two ranks have waiting on each other when one is lost.

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use rma_async::{Buf, Error, Peer, Region, Remote, Result, World};

use crate::support::{MIB, assert_lost, attach_sent, other};

pub const LEN: usize = 8 * MIB;
const NEVER: u64 = 99;

/// Exposes [`LEN`] bytes to the other rank, and attaches those that it exposes.
pub async fn exchange_regions(world: &World) -> Result<(Region<Buf<u8>>, Remote<u8>)> {
    let (peer, region) = (other(world), world.expose(world.buf(LEN)?)?);
    peer.send_value(1, region.token()).await?;
    let remote = attach_sent(&peer, 1).await?;
    world.barrier().await?;
    Ok((region, remote))
}

#[track_caller]
pub fn assert_lost_saying(result: Result<()>, peer: &Peer, words: &str) {
    assert_lost(result.clone(), peer.rank());
    assert!(result.clone().unwrap_err().to_string().contains(words), "{words}: {result:?}");
}

type Waiter<'a> = LocalBoxFuture<'a, Result<()>>;

fn once<'a, T>(future: impl Future<Output = Result<T, impl Into<Error>>> + 'a) -> Waiter<'a> {
    async { future.await.map(drop).map_err(Into::into) }.boxed_local()
}

fn repeat<'a, T>(mut step: impl AsyncFnMut() -> Result<T> + 'a) -> Waiter<'a> {
    Box::pin(async move {
        loop {
            step().await?;
        }
    })
}

/// Waits on the other rank in many ways, which send nothing unless `is_busy`, until all have failed.
pub async fn assert_all_lost(
    world: &World,
    remote: &Remote<u8>,
    is_busy: bool,
    words: &str,
) -> Result<()> {
    let peer = other(world);
    let mut waiters = vec![
        once(peer.recv::<u8>(NEVER)),
        once(peer.notified(NEVER)),
        once(world.recv::<u8>(NEVER)),
        once(peer.closed()),
    ];
    if is_busy {
        waiters.extend([
            repeat(async || Ok(remote.put(0, world.buf(LEN)?).await?)),
            repeat(async || Ok(remote.get(0, world.buf(LEN)?).await?)),
            repeat(async || remote.get_value(0).await),
            repeat(async || peer.alloc::<u64>(1).await?.fetch_add(0, 1).await),
            once(peer.send(NEVER + 1, world.buf::<u8>(LEN)?)),
        ]);
    }
    for result in join_all(waiters).await {
        assert_lost_saying(result, &peer, words);
    }
    assert_lost_saying(once(remote.put(0, world.buf(LEN)?)).await, &peer, words);
    assert_lost_saying(world.barrier().await, &peer, words);
    Ok(())
}
