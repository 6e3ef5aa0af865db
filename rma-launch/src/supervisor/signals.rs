//! Catches signals while a job runs, and gives them their old meaning back afterwards.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rma_os::signal::Mask;
use rustix::process::Signal;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use crate::sys::{self, Disposition};

const CAUGHT: [Signal; 8] = [
    Signal::CHILD,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::TSTP,
    Signal::USR1,
    Signal::USR2,
];

/// The number of jobs that this process is running.
static JOBS: Mutex<usize> = Mutex::new(0);
/// A handler cannot be removed, so it acts out the default action while this is set.
static NO_JOBS: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(AtomicBool::new(true)));

pub struct Signals {
    delivery: SignalDelivery<UnixStream, SignalOnly>,
    _unblocked: Mask,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let mut jobs = JOBS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut caught = vec![];
        for signal in CAUGHT {
            match (sys::disposition(signal), signal) {
                // Under `nohup` or without job control, the ranks inherit the deafness.
                (Disposition::Ignored, Signal::HUP | Signal::TSTP) => continue,
                (Disposition::Default, _) => {
                    let idle = Arc::clone(&NO_JOBS);
                    signal_hook::flag::register_conditional_default(signal.as_raw(), idle)?;
                }
                _ => {}
            }
            caught.push(signal);
        }
        let (read, write) = UnixStream::pair()?;
        let numbers = caught.iter().map(|signal| signal.as_raw());
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, numbers.clone())?;
        *jobs += 1;
        NO_JOBS.store(false, SeqCst);
        Ok(Self { delivery, _unblocked: Mask::unblock(numbers) })
    }

    pub fn take(&mut self) -> Vec<Signal> {
        self.delivery.pending().filter_map(Signal::from_named_raw).collect()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.delivery.get_read().as_fd()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let mut jobs = JOBS.lock().unwrap_or_else(PoisonError::into_inner);
        *jobs -= 1;
        NO_JOBS.store(*jobs == 0, SeqCst);
    }
}
