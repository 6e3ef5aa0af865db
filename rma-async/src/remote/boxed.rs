//! [`RemoteBox`].

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::invalid;

use super::{Keep, Remote};
use crate::engine::alloc::Placement;
use crate::engine::base::{BlockUse, Op};
use crate::finish::{self};
use crate::memory::bytes_of;
use crate::operation::Entry;
use crate::progress::Handle;
use crate::{Failed, Operation};

/// Zeroed memory that this rank has allocated at a peer, from [`Peer::alloc`](crate::Peer::alloc).
///
/// It derefs to a [`Remote`]. The memory is freed when this, the handles cloned or sliced from it,
/// and the operations on it are all gone.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let (to_one, to_zero) = (worlds[0].peer(1)?, worlds[1].peer(0)?);
/// let theirs = to_one.alloc::<u32>(3).await?;
/// theirs.put_value(1, 7).await?;
/// theirs.deliver(0).await?;
///
/// // At the peer, it arrives like any message.
/// assert_eq!(*to_zero.recv::<u32>(0).await?, [0, 7, 0]);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
pub struct RemoteBox<T>(Remote<T>);

/// What all the program's handles to a block have in common.
pub(super) struct Block {
    pub(super) handle: Arc<Handle>,
    /// `None` once a delivery has taken over.
    pub(super) share: Option<BlockUse>,
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(share) = self.share.take() {
            self.handle.let_go(share);
        }
    }
}

impl<T: Pod> RemoteBox<T> {
    pub(crate) fn alloc(
        handle: &Arc<Handle>,
        peer: Rank,
        len: usize,
        waits: bool,
    ) -> Operation<Self> {
        let bytes = bytes_of::<T>(len);
        // Checks the element type's size and alignment at compile time.
        Element::of::<T>();
        let mut driver = handle.lock();
        if let Some(placement) =
            bytes.as_ref().ok().and_then(|&bytes| driver.alloc().alloc_inline(peer, bytes))
        {
            return Operation::ready(Self::new(handle.clone(), placement));
        }
        Operation::waiting(
            Entry::new(handle, driver.alloc().start_alloc(peer, bytes, waits)),
            |wait| wait.map(|placement, handle| Self::new(handle.clone(), placement)),
        )
    }

    fn new(handle: Arc<Handle>, Placement { attachment, offset, len, block }: Placement) -> Self {
        let share = BlockUse::new(block);
        Self(Remote {
            attachment,
            start: offset,
            len: len / size_of::<T>(),
            identity: share.address(),
            keep: Keep::Block(Arc::new(Block { handle, share: Some(share) })),
            lane: None,
            element: PhantomData,
        })
    }

    /// Hands the memory to the peer that it is at, as a message with `tag`. A
    /// [`recv`](crate::Peer::recv) there gets it with no copy.
    ///
    /// It takes its place among this rank's messages now, and can be received once the operations
    /// that are under way on it have ended. Resolves when it is on its way, like a small send.
    /// Those that a batch or an aggregator still holds are sent now.
    ///
    /// # Errors
    ///
    /// Gives the box back if a clone or slice of it still exists, or if the peer is lost or closed.
    ///
    /// If an operation on it has failed, and its future has not returned the error, the delivery fails with
    /// that error, and the receive with [`PeerFailed`](crate::ErrorKind::PeerFailed).
    ///
    /// # Cancel safety
    ///
    /// The delivery goes on, and an error is kept for the next flush.
    pub fn deliver(mut self, tag: u64) -> Operation<(), Failed<Self>> {
        let (handle, peer) = (self.0.handle().clone(), self.0.attachment.peer);
        handle.send_held(peer..=peer);
        let Keep::Block(block) = &mut self.0.keep else { unreachable!("a box has a block") };
        let mut driver = handle.lock();
        let taken = driver.messages().check_can_send(peer, handle.tag(tag)).and_then(|()| {
            let share = Arc::get_mut(block).and_then(|block| block.share.take());
            share.ok_or_else(|| {
                invalid("a box cannot be delivered while a clone or slice of it exists")
            })
        });
        match taken {
            Ok(share) => {
                handle.count(self.0.attachment.peer, 1, self.0.len * size_of::<T>());
                let id = driver.alloc().start_delivery(share, handle.tag(tag), Element::of::<T>());
                Operation::waiting(Entry::new(&handle, id), |wait| {
                    finish::done(wait).map_err(|error| Failed::new(error, None))
                })
            }
            Err(error) => {
                let entry =
                    Entry::new(&handle, driver.base.fail(Op::failed(Some(peer)), error.clone()));
                Operation::failed(entry, Failed::new(error, Some(self)))
            }
        }
    }
}

impl<T> Deref for RemoteBox<T> {
    type Target = Remote<T>;

    #[inline(always)]
    fn deref(&self) -> &Remote<T> {
        &self.0
    }
}

impl<T: Pod> fmt::Debug for RemoteBox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteBox").field("rank", &self.rank()).field("len", &self.len()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Endpoint, ErrorKind, Transport};

    /// No safe program can aim at a box that it has delivered, so this goes behind the handle.
    #[tokio::test]
    async fn a_connection_that_touches_a_box_which_it_has_delivered_is_cut_off() -> crate::Result<()>
    {
        let cases =
            [Transport::Shm, Transport::Tcp].into_iter().flat_map(|via| [(via, 8), (via, 1 << 16)]);
        for ((transport, len), writes) in cases.flat_map(|case| [(case, false), (case, true)]) {
            let endpoint = || Endpoint::builder().transport(transport).endpoint();
            let listener = endpoint()?.listen("127.0.0.1:0")?;
            let work = async {
                let (server, client) =
                    tokio::try_join!(endpoint()?.connect(listener.address()), listener.accept())?;
                drop(server.alloc::<u8>(1 << 20).await?);
                let (boxed, _kept) =
                    (server.alloc::<u8>(len).await?, server.alloc::<u8>(len).await?);
                let lease = Remote::<u8>::whole(server.handle.clone(), boxed.0.attachment.clone());
                boxed.deliver(1).await?;
                let mut message = client.recv::<u8>(1).await?.into_buffer();
                message.fill(7);
                lease.put_slice(lease.len() - len, &vec![1; len]).await?;
                let touched = match writes {
                    true => lease.put_slice(0, &vec![1; len]).await,
                    false => lease.get_vec(0, len).await.map(drop),
                };
                assert_eq!(touched.unwrap_err().kind(), ErrorKind::PeerLost);
                assert!(message.iter().all(|&byte| byte == 7));
                crate::Result::<()>::Ok(())
            };
            tokio::time::timeout(std::time::Duration::from_secs(60), work)
                .await
                .expect("it hangs")?;
        }
        Ok(())
    }
}
