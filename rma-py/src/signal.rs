//! How a wake-up gets from the engine to threads and event loops, with no GIL.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::thread::{self, Thread};
use std::time::Instant;

use pyo3::prelude::*;
use rma_fork::{CloseOnFork, PerProcess};
use rma_os::eventfd::EventFd;

use crate::lock;

/// The waker of one operation, for any number of tasks and threads.
#[derive(Default)]
pub(crate) struct Signal {
    wakes: AtomicU64,
    listeners: PerProcess<Mutex<Listeners>>,
}

#[derive(Default)]
struct Listeners {
    threads: Vec<Thread>,
    tasks: Vec<Task>,
}

impl Signal {
    pub(crate) fn wakes(&self) -> u64 {
        self.wakes.load(SeqCst)
    }

    /// Sleeps until the first wake-up after those `seen`, or until `end`. It may return sooner.
    pub(crate) fn sleep(&self, seen: u64, end: Instant) {
        let this = thread::current();
        lock(self.listeners.get()).threads.push(this.clone());
        if self.wakes() == seen {
            thread::park_timeout(end.saturating_duration_since(Instant::now()));
        }
        lock(self.listeners.get()).threads.retain(|thread| thread.id() != this.id());
    }

    /// Rings `bell` with `key` at the first wake-up after those `seen`, or with `None` at once.
    pub(crate) fn ring_after(&self, seen: Option<u64>, bell: &Bell, key: u64) {
        let (task, mut listeners) =
            (Task { line: bell.0.clone(), key }, lock(self.listeners.get()));
        if Some(self.wakes()) == seen {
            listeners.tasks.push(task);
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.wakes.fetch_add(1, SeqCst);
        let mut listeners = lock(self.listeners.get());
        listeners.threads.iter().for_each(Thread::unpark);
        listeners.tasks.clear();
    }
}

/// A task that waits on an event loop. It is woken as this is dropped, so no loop keeps it for ever.
struct Task {
    line: Arc<Line>,
    key: u64,
}

impl Drop for Task {
    fn drop(&mut self) {
        let mut keys = lock(self.line.keys.get());
        keys.push(self.key);
        let is_first = keys.len() == 1;
        drop(keys);
        if is_first {
            self.line.fd.ring();
        }
    }
}

struct Line {
    fd: EventFd<CloseOnFork>,
    keys: PerProcess<Mutex<Vec<u64>>>,
}

/// The eventfd of one event loop.
#[pyclass(frozen, module = "rma_async._native")]
pub(crate) struct Bell(Arc<Line>);

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let fd = CloseOnFork::open(|| EventFd::new().map(|fd| fd.0))?;
        Ok(Self(Arc::new(Line { fd: EventFd(fd), keys: PerProcess::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.fd.0.as_raw_fd()
    }

    /// The keys of the tasks to wake.
    fn answer(&self) -> Vec<u64> {
        self.0.fd.clear();
        std::mem::take(&mut lock(self.0.keys.get()))
    }
}
