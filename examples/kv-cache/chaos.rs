//! Starts the prefill workers, and stops and kills them at random.

use std::process::{Child, Command};
use std::time::Duration;

use rma_async::Address;
use rustix::process::{Pid, Signal, kill_process};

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
    all: Vec<Worker>,
    pub stopped: usize,
    pub killed: usize,
}

impl Workers {
    pub fn start(address: &Address, count: u8) -> Result<Self> {
        let all = (0..count).map(|_| Worker::start(address)).collect::<Result<_>>()?;
        Ok(Self { address: address.clone(), all, stopped: 0, killed: 0 })
    }

    /// Fails if a worker has ended by itself.
    pub fn check(&mut self) -> Result<()> {
        for Worker(child) in &mut self.all {
            if let Some(status) = child.try_wait()? {
                return Err(format!("a prefill worker has ended with {status}").into());
            }
        }
        Ok(())
    }

    /// Stops a worker for a while, or every other time kills one and starts another.
    pub async fn harm_one(&mut self) -> Result<()> {
        let index = fastrand::usize(..self.all.len());
        if self.killed < self.stopped {
            self.all[index] = Worker::start(&self.address)?;
            self.killed += 1;
        } else {
            let pid = Pid::from_child(&self.all[index].0);
            kill_process(pid, Signal::STOP)?;
            self.stopped += 1;
            tokio::time::sleep(STOP).await;
            kill_process(pid, Signal::CONT)?;
        }
        Ok(())
    }
}
