//! [`Failed`].

use std::{fmt, io};

use rma_core::error::Error;

/// The error of an operation that owned something of yours, with that thing.
///
/// `?` turns it into an [`Error`] or an [`io::Error`], and frees the buffer. In a `Box<dyn Error>` it
/// stays a `Failed`, and keeps the buffer.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let (world, peer) = (&worlds[0], worlds[0].peer(1)?);
/// let theirs = peer.alloc::<u8>(2).await?;
/// let failed = theirs.put(0, world.buf_from(&[1, 2, 3])?).await.unwrap_err();
/// assert_eq!(failed.error().kind(), rma_async::ErrorKind::OutOfBounds);
/// assert_eq!(*failed.into_buffer().unwrap(), [1, 2, 3]);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
pub struct Failed<B>(Box<(Error, Option<B>)>);

impl<B> Failed<B> {
    #[cold]
    pub(crate) fn new(error: Error, buffer: Option<B>) -> Self {
        Self(Box::new((error, buffer)))
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// What the operation was given. A get or a receive may have written part of it.
    ///
    /// It is `None` if a lost peer or the network may still reach the memory, or if the memory has
    /// already been handed to the peer.
    pub fn into_buffer(self) -> Option<B> {
        self.0.1
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.0.0
    }
}

impl<B> From<Failed<B>> for io::Error {
    fn from(failed: Failed<B>) -> Self {
        Error::from(failed).into()
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}
