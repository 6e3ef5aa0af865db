//! [`Failed`].

use std::{fmt, io};

use rma_core::error::Error;

/// The error of an operation that owned something of yours, with that thing.
///
/// `?` turns it into an [`Error`] and frees the buffer.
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
