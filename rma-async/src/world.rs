//! [`World`].

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::error::{Result, lost};

use crate::engine::driver::Driver;
use crate::finish::{self};
use crate::progress::Handle;
use crate::{
    Aggregator, Buf, Builder, Condition, Destination, Endpoint, Failed, Message, Notification,
    Notifications, Operation, Peer, Region, Remote, Simulation, Source, Word, message,
    notification,
};

/// This rank's part in a job, or in a group of its ranks that has been [split off](Self::split).
///
/// It is cheap to clone and can be used from any thread. End with [`close`](Self::close). A rank that
/// instead drops the world, and every peer, handle and future that came from it, is lost to the others.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rma_async::Result<()> {
/// let world = rma_async::World::init().await?; // with no launcher, a world of one
/// println!("rank {} of {}", world.rank(), world.size());
/// world.barrier().await?;
/// world.close().await
/// # }
/// ```
#[derive(Clone)]
pub struct World {
    endpoint: Endpoint,
}

impl World {
    pub(crate) fn new(handle: Arc<Handle>) -> Self {
        Self { endpoint: Endpoint { handle } }
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.endpoint.handle
    }

    /// Settings for a world. The functions below are short for the builder's, with none chosen.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Joins the job that a launcher started. Run alone, this is a world of one. See [`Builder::init`].
    ///
    /// # Cancel safety
    ///
    /// As for [`Builder::init`].
    pub async fn init() -> Result<Self> {
        Self::builder().init().await
    }

    /// Joins the job, or with no launcher runs this program as `ranks` local ranks. See
    /// [`Builder::init_or_spawn`].
    ///
    /// # Cancel safety
    ///
    /// As for [`Builder::init_or_spawn`].
    pub async fn init_or_spawn(ranks: usize) -> Result<Self> {
        Self::builder().init_or_spawn(ranks).await
    }

    /// Every rank of a world within this process, for tests. See [`Builder::local`].
    pub fn local(ranks: usize) -> Result<Vec<Self>> {
        Self::builder().local(ranks)
    }

    /// Every rank of a world on an unkind simulated network, for tests. See [`Builder::simulated`].
    pub fn simulated(ranks: usize, seed: u64) -> Result<Vec<Self>> {
        Self::builder().simulated(ranks, Simulation::new(seed))
    }

    /// This rank's number, from zero.
    pub fn rank(&self) -> usize {
        self.handle().group.place as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.handle().group.size as usize
    }

    /// The transports, heap and progress behind this world.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// A handle to `rank`, which may be this one.
    ///
    /// # Errors
    ///
    /// If there is no such rank.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        Ok(Peer { rank: self.handle().member(rank)?, handle: self.handle().clone() })
    }

    /// The name of the host that `rank` runs on, or its [`Builder::host_id`]. The launcher is asked, so that rank may be lost.
    ///
    /// # Errors
    ///
    /// If there is no such rank, or the launcher does not tell.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn host_of(&self, rank: usize) -> Result<String> {
        crate::bootstrap::host_of(self.handle(), self.handle().member(rank)?).await
    }

    /// Allocates `len` zeroed elements.
    ///
    /// # Errors
    ///
    /// If the heap is at its [limit](Builder::heap_limit), or the system at one of its own.
    pub fn buf<T: Pod>(&self, len: usize) -> Result<Buf<T>> {
        self.endpoint.buf(len)
    }

    /// Allocates a copy of `data`.
    ///
    /// # Errors
    ///
    /// As for [`buf`](Self::buf).
    pub fn buf_from<T: Pod>(&self, data: &[T]) -> Result<Buf<T>> {
        self.endpoint.buf_from(data)
    }

    /// Lets peers reach `buffer`: to read and write a [`Buf`] or [`Pages`](crate::Pages), or to read what is frozen.
    /// They can for as long as the [`Region`] is kept.
    ///
    /// # Errors
    ///
    /// If this rank has closed, or has 1,048,576 regions already.
    pub fn expose<B: Source>(&self, buffer: B) -> std::result::Result<Region<B>, Failed<B>> {
        self.endpoint.expose(buffer)
    }

    /// As [`Peer::recv`], from any rank.
    ///
    /// The message might have been due from a rank that dies, so each death fails the waits for any
    /// rank that are pending, or else the next one. Later ones wait for the survivors.
    ///
    /// # Cancel safety
    ///
    /// As for [`Peer::recv`].
    pub fn recv<T: Pod>(&self, tag: u64) -> Operation<Message<Buf<T>>> {
        message::recv(self.handle(), self.handle().any_source(tag))
    }

    /// As [`Peer::recv_into`], from any rank. Deaths fail it as they do [`recv`](Self::recv).
    ///
    /// # Cancel safety
    ///
    /// As for [`Peer::recv_into`].
    pub fn recv_into<B: Destination>(
        &self,
        tag: u64,
        buffer: B,
    ) -> Operation<Message<B>, Failed<B>> {
        message::recv_into(self.handle(), self.handle().any_source(tag), buffer)
    }

    /// As [`Peer::wait_until`], for a word that any rank may update. Deaths fail it as they do [`recv`](Self::recv).
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub fn wait_until<T: Word>(
        &self,
        ours: &Remote<T>,
        offset: usize,
        condition: Condition<T>,
    ) -> Operation<T> {
        ours.wait_until(self.handle(), self.handle().any_source(0), offset, condition)
    }

    /// As [`Peer::notified`], from any rank. Deaths fail it as they do [`recv`](Self::recv).
    ///
    /// # Cancel safety
    ///
    /// As for [`Peer::notified`].
    pub fn notified(&self, tag: u64) -> Operation<Notification> {
        notification::one(self.handle(), self.handle().any_source(tag))
    }

    /// As [`Peer::notified_many`], from any ranks. Deaths fail it as they do [`recv`](Self::recv).
    ///
    /// # Cancel safety
    ///
    /// As for [`Peer::notified_many`].
    pub fn notified_many(&self, tag: u64, count: usize) -> Operation<()> {
        notification::many(self.handle(), self.handle().any_source(tag), count)
    }

    /// As [`Peer::notifications`], from any rank.
    ///
    /// # Cancel safety
    ///
    /// As for [`Peer::notifications`].
    pub fn notifications(&self, tag: u64) -> Notifications {
        Notifications::new(self.handle(), self.handle().any_source(tag))
    }

    /// As [`Peer::discard_notifications`], from any rank.
    pub fn discard_notifications(&self, tags: impl RangeBounds<u64>) -> u64 {
        notification::discard(self.handle(), None, tags)
    }

    /// A way to send small updates to many ranks, which holds back fewer than `limit` of them.
    ///
    /// # Errors
    ///
    /// If `limit` is zero.
    pub fn aggregator(&self, limit: usize) -> Result<Aggregator> {
        Aggregator::new(self.handle().clone(), limit)
    }

    /// Waits for every put, get, accumulate and atomic that started before this call, in any lane
    /// and any world of this rank, awaited or not. It first sends what batches and aggregators hold.
    ///
    /// Fails with the error of an operation that started before this call and whose future was dropped,
    /// unless that error was reported before this call. One call reports the errors of one peer, and gives
    /// the first. Those of a connection are left to its own [`flush`](Peer::flush) and [`close`](Peer::close),
    /// and to [`Endpoint::close`].
    ///
    /// # Cancel safety
    ///
    /// An error that it would have reported is kept for the next flush.
    pub fn flush(&self) -> Operation<()> {
        crate::flush::start(self.handle(), None)
    }

    /// Ends this rank's part in the job. Every rank calls it.
    ///
    /// From the call on, new operations and unmatched receives fail, on every clone. Operations
    /// that are under way drain, and this rank's memory stays within reach until all ranks have
    /// closed. A barrier or collective that this rank has entered ends first, so it waits for the
    /// others to enter that or to close. It fails if a rank was lost, or with the error of a dropped operation
    /// that nothing has reported; it waits for the live ranks and closes the world either way. Connections
    /// close with it, as they do with [`Endpoint::close`].
    ///
    /// A world that was [split off](Self::split) closes alone. Its messages, waits and collectives end
    /// in the same way, and this flushes and waits for its other ranks. Memory and the job go on.
    ///
    /// # Cancel safety
    ///
    /// Closing goes on only while some other handle to this world is alive.
    pub fn close(self) -> Operation<()> {
        let handle = self.handle();
        handle.send_held(0..=Rank::MAX);
        let start = |driver: &mut Driver| match handle.is_whole_job() {
            true => driver.shutdown().start_close(),
            false => driver.collectives().start_leaving(handle.context),
        };
        Operation::start(handle, start, finish::done)
    }

    /// Drops out of the job at once, as a rank does that dies. The process goes on, and so do the other
    /// ranks. On a world that was [split off](Self::split), too, this rank leaves the whole job.
    pub fn abort(self) {
        self.handle().lock().shutdown().go_down(lost(self.handle().rank, "it aborted"));
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
