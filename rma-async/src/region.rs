//! [`Region`].

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use rma_core::element::Element;
use rma_core::error::{Result, invalid};

use crate::finish::{self};
use crate::memory::{Source, from_raw, into_raw};
use crate::progress::Handle;
use crate::{Failed, Operation, Peer, Remote, Token};

/// A buffer that peers can reach: read-write if it is a [`Buf`](crate::Buf) or [`Pages`](crate::Pages), and read-only if it is
/// frozen. [`World::expose`](crate::World::expose) or
/// [`Endpoint::expose`](crate::Endpoint::expose) makes one.
///
/// Peers may be writing it, so it is no slice. Its owner uses it as they do, through the [`Remote`]
/// that it derefs to, or takes the buffer back with [`revoke`](Self::revoke). Dropping it revokes it.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let (owner, other) = (&worlds[0], &worlds[1]);
/// let region = owner.expose(owner.buf::<u64>(8)?)?;
/// let token = region.token(); // send it to a peer, which does this:
/// let remote = other.peer(0)?.attach(token).await?;
/// remote.put_value(3, 42).await?;
///
/// assert_eq!(region.revoke().await?[3], 42);
/// assert!(remote.put_value(3, 43).await.is_err());
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
#[must_use = "the region is revoked when this is dropped"]
pub struct Region<B: Source> {
    remote: Remote<B::Element>,
    token: Token<B::Element>,
    is_revoked: bool,
}

impl<B: Source> Region<B> {
    pub(crate) fn expose(handle: &Arc<Handle>, buffer: B) -> std::result::Result<Self, Failed<B>> {
        let mut memory = Some(into_raw(buffer));
        let mut driver = handle.lock();
        let exposed = driver.regions().expose(&mut memory, Element::of::<B::Element>());
        let attachment = exposed.map_err(|error| Failed::new(error, memory.map(from_raw)))?;
        let token = Token::new(handle.incarnation, attachment.region.id);
        Ok(Self { remote: Remote::whole(handle.clone(), attachment), token, is_revoked: false })
    }

    /// The name by which any rank that is told it can attach this region.
    pub fn token(&self) -> Token<B::Element> {
        self.token
    }

    /// The [`token`](Self::token), and word to `peer` ahead of it, so that its attach needs no round trip.
    ///
    /// # Errors
    ///
    /// If `peer` is lost or belongs to another endpoint, or this rank has closed.
    pub fn grant(&self, peer: &Peer) -> Result<Token<B::Element>> {
        if !peer.handle.shares_engine(self.remote.handle()) {
            return Err(invalid(
                "a region can be granted only to a peer of the endpoint that exposed it",
            ));
        }
        peer.handle.lock().regions().grant(self.token.parts().1, peer.rank).map(|()| self.token)
    }

    /// Takes the buffer back. A put that is under way lands first or fails, and later ones fail.
    ///
    /// Pages and other memory of the program's own come back at the same addresses. On shared memory and TCP that
    /// needs nothing from any peer. Over RDMA this waits for each peer that has attached the region, and if one is lost, the pages are
    /// [quarantined](crate::Pool::quarantined) and this fails with [`PeerLost`](crate::ErrorKind::PeerLost).
    ///
    /// For memory of the heap, this also waits for a rank of this host that is stopped in the middle of an access, until it goes on, dies or
    /// is [disconnected](Peer::disconnect). If a lost peer may still reach such memory, the result is
    /// a copy, and the old addresses are never used again. It works after `close` too.
    ///
    /// # Cancel safety
    ///
    /// The region is revoked all the same, and the buffer is freed.
    pub fn revoke(mut self) -> Operation<B> {
        self.start_revoke()
    }

    fn start_revoke(&mut self) -> Operation<B> {
        self.is_revoked = true;
        Operation::start(
            self.remote.handle(),
            |driver| driver.regions().start_revoke(self.token.parts().1),
            |wait| finish::revoked(wait).map_err(Into::into),
        )
    }
}

impl<B: Source> Drop for Region<B> {
    fn drop(&mut self) {
        if !self.is_revoked {
            drop(self.start_revoke());
        }
    }
}

impl<B: Source> Deref for Region<B> {
    type Target = Remote<B::Element>;

    fn deref(&self) -> &Self::Target {
        &self.remote
    }
}

impl<B: Source> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("len", &self.len())
            .field("is_writable", &self.is_writable())
            .finish()
    }
}
