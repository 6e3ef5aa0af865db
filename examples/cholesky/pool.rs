//! The threads that compute, so that tokio's only ever wait and communicate.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::channel::oneshot;
use rayon::{ThreadPool, ThreadPoolBuilder};

type Job = Box<dyn FnOnce() + Send>;

/// A rayon pool that takes the most urgent job first.
#[derive(Clone)]
pub struct Pool {
    threads: Arc<ThreadPool>,
    ready: Arc<Mutex<BTreeMap<u64, Job>>>,
}

impl Pool {
    pub fn new() -> Result<Self, String> {
        let threads = ThreadPoolBuilder::new().build().map_err(|error| {
            format!("cannot start the threads that compute: {error}; lower RAYON_NUM_THREADS")
        })?;
        Ok(Self { threads: Arc::new(threads), ready: Arc::default() })
    }

    pub fn threads(&self) -> usize {
        self.threads.current_num_threads()
    }

    /// Runs `work` ahead of all that waits with a later `turn`. No two jobs may wait with the same.
    pub async fn run<T: Send + 'static>(
        &self,
        turn: u64,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (done, result) = oneshot::channel();
        // Nobody listens once the rank has failed.
        self.ready.lock().unwrap().insert(turn, Box::new(move || drop(done.send(work()))));
        // Rayon has no priorities, so a thread chooses its job only when it is free.
        let ready = self.ready.clone();
        self.threads.spawn(move || {
            let (_, job) = ready.lock().unwrap().pop_first().expect("each spawn has left a job");
            job();
        });
        result.await.expect("a panic on the pool ends the process")
    }
}
