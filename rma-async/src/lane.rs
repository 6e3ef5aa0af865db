//! [`Lane`].

use std::fmt;
use std::sync::Arc;

use crate::progress::Handle;

/// A set of queues for one-sided operations over the fabric, from [`Endpoint::lane`](crate::Endpoint::lane).
///
/// Threads get lanes by themselves, as the [`LanePolicy`](crate::LanePolicy) says. This is for a
/// program that would rather choose, such as one whose tasks move between threads: operations on
/// [`remote.on(&lane)`](crate::Remote::on) use that lane from any thread.
///
/// The progress task drives every lane, and a flush covers them all. Shared memory and TCP have no use for
/// lanes, and messages and notified transfers always take the first.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::simulated(2, 1)?;
/// # let world = &worlds[0];
/// # let counters = world.peer(1)?.alloc::<u64>(1).await?;
/// let counters = counters.on(&world.endpoint().lane()?)?;
/// counters.fetch_add(0, 1).await?;
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Lane {
    pub(crate) handle: Arc<Handle>,
    pub(crate) number: u8,
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lane").field(&self.number).finish()
    }
}
