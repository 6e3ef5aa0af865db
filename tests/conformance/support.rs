//! What many promises share.

use std::fmt::Debug;

use futures::future::{FutureExt, LocalBoxFuture, join_all, try_join_all};
pub use rma_async::{
    Buf, Error, ErrorKind, Layout, Peer, Reduction, Region, Remote, Result, World,
};
use rma_async::{Pod, Source};

pub use crate::data::{Random, assert_pattern, drop_in_a_panic, is_zero, pattern, poll_times};

/// Travels in one frame on every transport.
pub const EAGER: usize = 4096;
/// The most that does so on all, and on any.
pub const EAGER_LIMITS: [usize; 2] = [16_304, 160 << 10];
/// A send of this waits for its receive on every transport.
pub const ANNOUNCED: usize = EAGER_LIMITS[1] + 1;
/// Past the offload threshold, and many chunks or network transfers long.
pub const LARGE: usize = 600_001;
/// One length for each way that bytes travel.
pub const KINDS: [usize; 3] = [8, 20_000, LARGE];
/// The size of a lease.
pub const MIB: usize = 1 << 20;

/// Lengths around the eager limits, a chunk, the simulator's largest transfer and the offload threshold.
pub fn sizes() -> impl Iterator<Item = usize> {
    let [short, long] = EAGER_LIMITS;
    let edges =
        [1, 8, 64, 2048, short, 64 << 10, long, 100_003, 200_006, 384 << 10, 512 << 10, MIB];
    edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1])
}

pub fn patterned(world: &World, len: usize, salt: usize) -> Result<Buf<u8>> {
    world.buf_from(&pattern(len, salt))
}

/// The first rank's handle to the last, and the last's to the first. In a world of one both are itself.
pub fn ends(worlds: &[World]) -> Result<(Peer, Peer)> {
    Ok((worlds[0].peer(worlds.len() - 1)?, last(worlds).peer(0)?))
}

pub fn last(worlds: &[World]) -> &World {
    &worlds[worlds.len() - 1]
}

/// Exposes `buffer` at the last rank, and attaches it at the first.
pub async fn share<B: Source>(
    worlds: &[World],
    buffer: B,
) -> Result<(Region<B>, Remote<B::Element>)> {
    let region = last(worlds).expose(buffer)?;
    let remote = ends(worlds)?.0.attach(region.token()).await?;
    Ok((region, remote))
}

pub async fn share_zeros<T: Pod>(
    worlds: &[World],
    len: usize,
) -> Result<(Region<Buf<T>>, Remote<T>)> {
    share(worlds, last(worlds).buf(len)?).await
}

/// The owner's own handle to `region`, and every rank's attached one.
pub async fn everyone<T: Pod>(worlds: &[World], region: &Region<Buf<T>>) -> Result<Vec<Remote<T>>> {
    let mut remotes = vec![Remote::clone(region)];
    for world in worlds {
        remotes.push(world.peer(region.rank())?.attach(region.token()).await?);
    }
    Ok(remotes)
}

/// Allocates at `owner` so that an empty lease of the full size is at hand.
pub async fn grow_leases(owner: &Peer) -> Result<()> {
    owner.alloc::<u8>(MIB).await.map(drop)
}

pub fn erased<T, E: Into<Error>>(
    future: impl Future<Output = Result<T, E>> + 'static,
) -> LocalBoxFuture<'static, Result<()>> {
    future.map(|result| result.map(drop).map_err(Into::into)).boxed_local()
}

/// Checks that `result` is an error of `kind`, and gives it.
#[track_caller]
pub fn fails<T, E: Into<Error>>(result: Result<T, E>, kind: ErrorKind) -> Error {
    let Err(error) = result.map_err(Into::into) else { panic!("expected {kind:?}, got success") };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// As `fails`, for an error that names `rank`.
#[track_caller]
pub fn blames<T, E: Into<Error>>(result: Result<T, E>, kind: ErrorKind, rank: usize) {
    let error = fails(result, kind);
    assert_eq!(error.rank(), Some(rank), "{error}");
    assert!(error.to_string().contains(&format!("rank {rank}")), "{error}");
}

/// Lets every rank and every other future take a step.
pub async fn step(worlds: &[World]) {
    worlds.iter().for_each(|world| _ = world.endpoint().progress());
    std::thread::yield_now();
    tokio::task::yield_now().await;
}

/// Waits for `condition`, for as long as the watchdog allows.
pub async fn until(worlds: &[World], mut condition: impl FnMut() -> bool) {
    while !condition() {
        step(worlds).await;
    }
}

pub async fn assert_pending<F: Future<Output: Debug> + Unpin>(future: &mut F) {
    let output = poll_times(future, 30).await;
    assert!(output.is_none(), "it resolved too early, with {output:?}");
}

pub async fn barrier(worlds: &[World]) -> Result<()> {
    try_join_all(worlds.iter().map(World::barrier)).await.map(drop)
}

pub async fn close_each(worlds: Vec<World>) -> Vec<Result<()>> {
    join_all(worlds.into_iter().map(World::close)).await
}

pub async fn close(worlds: Vec<World>) -> Result<()> {
    close_each(worlds).await.into_iter().collect()
}

pub fn used(world: &World) -> usize {
    world.endpoint().stats().heap_used()
}

/// Runs `program` on two ranks, and tells whether rank 1 ends it before it is killed. Rank 0 may fail only for that.
pub async fn victim_finishes(worlds: &[World], program: impl AsyncFn(World) -> Result<()>) -> bool {
    let (survivor, victim) = futures::join!(program(worlds[0].clone()), program(worlds[1].clone()));
    if survivor.is_err() {
        assert!(victim.is_err());
        blames(survivor, ErrorKind::PeerLost, 1);
    }
    victim.is_ok()
}
