//! The ranks' standard streams. Threads copy them, so a slow reader never holds up supervision.

mod input;
mod lines;
mod mailbox;
mod output;
mod relay;

use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result, retry_on_intr};

pub use self::input::input_for;
pub use self::output::{Output, Pipes};

/// Waits for room even if whoever shares `fd` has made it non-blocking.
fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(fd, bytes)) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None))?;
            }
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
