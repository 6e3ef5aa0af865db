//! What two ranks have waiting on each other when one is lost.

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use rma_async::{Buf, Peer, Region, Remote, Result, World};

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

async fn repeat(mut step: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    loop {
        step().await?;
    }
}

/// Waits on the other rank in many ways, which send nothing unless `is_busy`, until all have failed.
pub async fn assert_all_lost(
    world: &World,
    remote: &Remote<u8>,
    is_busy: bool,
    words: &str,
) -> Result<()> {
    let peer = other(world);
    let mut waiters: Vec<LocalBoxFuture<Result<()>>> = vec![
        async { peer.recv::<u8>(NEVER).await.map(drop) }.boxed_local(),
        async { peer.notified(NEVER).await.map(drop) }.boxed_local(),
        async { world.recv::<u8>(NEVER).await.map(drop) }.boxed_local(),
        peer.closed().boxed_local(),
    ];
    let put = async || Ok(drop(remote.put(0, world.buf(LEN)?).await?));
    if is_busy {
        waiters.extend([
            repeat(put).boxed_local(),
            repeat(async || Ok(drop(remote.get(0, world.buf(LEN)?).await?))).boxed_local(),
            repeat(async || remote.get_value(0).await.map(drop)).boxed_local(),
            repeat(async || peer.alloc::<u64>(1).await?.fetch_add(0, 1).await.map(drop))
                .boxed_local(),
            async { Ok(drop(peer.send(NEVER + 1, world.buf::<u8>(LEN)?).await?)) }.boxed_local(),
        ]);
    }
    for result in join_all(waiters).await {
        assert_lost_saying(result, &peer, words);
    }
    assert_lost_saying(put().await, &peer, words);
    assert_lost_saying(world.barrier().await, &peer, words);
    Ok(())
}
