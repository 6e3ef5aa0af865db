//! A queue between threads whose receiver waits in `poll`.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rma_os::eventfd::EventFd;
use rustix::io::Result;

pub struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    bell: EventFd,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { items: Mutex::default(), bell: EventFd::new()? }))
    }

    pub fn post(&self, item: T) {
        self.items.lock().unwrap_or_else(PoisonError::into_inner).push(item);
        self.bell.ring();
    }

    pub fn take(&self) -> Vec<T> {
        // Silenced first, so that an item posted from here on rings again.
        self.bell.clear();
        mem::take(&mut self.items.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
