//! Starts the prefill workers, and stops and kills them at random.

use std::cell::Cell;
use std::process::{Child, Command};
use std::time::Duration;

use rma_async::Address;
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::Mutex;

use crate::protocol::{ADDRESS, Result};

/// How often a worker is stopped in a run, and how often one is killed.
pub const MISHAPS: usize = 4;
const STOP: Duration = Duration::from_millis(30);

struct Worker(Child);

impl Worker {
    fn start(address: &Address) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).env(ADDRESS, address.to_string());
        Ok(Self(command.spawn()?))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Workers {
    address: Address,
    all: Mutex<Vec<Worker>>,
    pub stopped: Cell<usize>,
    pub killed: Cell<usize>,
}

impl Workers {
    pub fn start(address: &Address, count: u8) -> Result<Self> {
        let all = (0..count).map(|_| Worker::start(address)).collect::<Result<Vec<_>>>()?;
        Ok(Self { address: address.clone(), all: all.into(), stopped: 0.into(), killed: 0.into() })
    }

    /// Fails when a worker ends by itself.
    pub async fn watch(&self) -> Result<()> {
        loop {
            tokio::time::sleep(STOP).await;
            for Worker(child) in self.all.lock().await.iter_mut() {
                if let Some(status) = child.try_wait()? {
                    return Err(format!("a prefill worker has ended with {status}").into());
                }
            }
        }
    }

    /// At even intervals among the `requests`, stops a worker for a while, or kills one and starts another.
    pub async fn harm_if_due(&self, id: u64, requests: u64) -> Result<()> {
        let interval = requests.div_ceil(2 * MISHAPS as u64 + 1);
        if id == 0 || !id.is_multiple_of(interval) {
            return Ok(());
        }
        let mut all = self.all.lock().await;
        let index = fastrand::usize(..all.len());
        if self.killed < self.stopped {
            all[index] = Worker::start(&self.address)?;
            self.killed.update(|killed| killed + 1);
        } else {
            let pid = Pid::from_child(&all[index].0);
            kill_process(pid, Signal::STOP)?;
            self.stopped.update(|stopped| stopped + 1);
            tokio::time::sleep(STOP).await;
            kill_process(pid, Signal::CONT)?;
        }
        Ok(())
    }
}
