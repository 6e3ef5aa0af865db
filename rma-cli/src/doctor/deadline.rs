//! A time limit for calls that cannot be interrupted, such as those into libfabric.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// Loading libfabric, or making a first connection over verbs, can take over a second.
const LIMIT: Duration = Duration::from_secs(15);

static HAS_STUCK_THREAD: AtomicBool = AtomicBool::new(false);

/// Runs `work` on a thread that is abandoned if it takes too long. `what` is an error's subject.
pub fn within<T: Send + 'static>(
    what: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, String> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(work()).is_ok()).map_err(|error| {
        format!("cannot start a thread: {error}; check `ulimit -u` and `ulimit -v`")
    })?;
    receiver.recv_timeout(LIMIT).map_err(|error| match error {
        RecvTimeoutError::Timeout => {
            HAS_STUCK_THREAD.store(true, Relaxed);
            format!("{what} did not finish within {} s", LIMIT.as_secs())
        }
        RecvTimeoutError::Disconnected => format!("{what} panicked; see standard error"),
    })
}

/// An ordinary exit runs the destructors of libraries, which want locks that a stuck thread may hold.
pub fn exit(status: u8) -> ExitCode {
    if HAS_STUCK_THREAD.load(Relaxed) {
        signal_hook::low_level::exit(status.into());
    }
    status.into()
}
