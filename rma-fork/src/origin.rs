//! Tells what this process has made from what it has inherited.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The forks between the first process and this one. It changes only while there is one thread.
static GENERATION: AtomicU64 = AtomicU64::new(0);

pub(crate) fn begin_generation() {
    GENERATION.fetch_add(1, Relaxed);
}

/// The process that made something. A process id would not do, since namespaces repeat them.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u64);

impl Origin {
    pub fn here() -> Self {
        crate::handlers::install();
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// A value that a child never uses or drops, since a thread may have been changing it at the fork.
pub struct PerProcess<T> {
    origin: Origin,
    /// Taken only as it is dropped.
    value: Option<T>,
    successor: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    pub fn new(value: T) -> Self {
        Self { origin: Origin::here(), value: Some(value), successor: OnceLock::new() }
    }

    /// For a `static`. `value` is that of the process that was not forked.
    pub const fn initial(value: T) -> Self {
        Self { origin: Origin(0), value: Some(value), successor: OnceLock::new() }
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }
}

impl<T: Default> PerProcess<T> {
    /// This process's value, which in a child starts as the default.
    #[inline]
    pub fn get(&self) -> &T {
        match &self.value {
            Some(value) if !self.is_inherited() => value,
            _ => self.get_in_child(),
        }
    }

    #[cold]
    fn get_in_child(&self) -> &T {
        self.successor.get_or_init(Box::default).get()
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
