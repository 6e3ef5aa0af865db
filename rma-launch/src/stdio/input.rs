//! Standard input, which belongs to rank 0.

use std::io::{self, IsTerminal, PipeWriter};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio::stdin;

use crate::terminal::Terminal;

/// Nothing tells a process that it is in the foreground again, so it retries while input waits.
const BACKGROUND_RETRY: Duration = Duration::from_millis(50);
/// Input that stays unread for this many retries is not for a rank that has borrowed the terminal.
const RETRIES_TO_TAKE_BACK: u32 = 5;

pub fn input_for(rank: u32, terminal: &Arc<Terminal>) -> io::Result<Stdio> {
    if rank != 0 {
        return Ok(Stdio::null());
    }
    if !stdin().is_terminal() {
        return Ok(Stdio::inherit());
    }
    // The ranks are outside the terminal's foreground group, so reading it would stop them.
    let ((reader, writer), terminal) = (io::pipe()?, terminal.clone());
    rma_os::thread::spawn("rma-input", move || copy_terminal(&terminal, &writer))?;
    Ok(reader.into())
}

/// Ends with the input, or when nobody is left to read the pipe.
fn copy_terminal(terminal: &Terminal, pipe: &PipeWriter) -> rustix::io::Result<()> {
    let input = stdin();
    let (mut buffer, mut retries) = ([0; 4096], 0);
    loop {
        let mut fds = [PollFd::new(pipe, PollFlags::empty()), PollFd::new(&input, PollFlags::IN)];
        let timeout = (retries > 0).then(Timespec::default);
        if retry_on_intr(|| poll(&mut fds, timeout.as_ref()))? == 0 {
            retries = 0;
            continue;
        }
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        let hung_up = fds[1].revents().contains(PollFlags::HUP);
        // This thread blocks SIGTTIN, so a read from the background fails and stops nobody.
        match rustix::io::read(input, &mut buffer) {
            Ok(0) => return Ok(()),
            Ok(len) => {
                retries = 0;
                super::write_all(pipe.as_fd(), &buffer[..len])?;
            }
            Err(Errno::INTR | Errno::AGAIN) => {}
            Err(Errno::IO) if !hung_up && retries == RETRIES_TO_TAKE_BACK => {
                retries = 0;
                terminal.take_back();
            }
            Err(Errno::IO) if !hung_up => {
                retries += 1;
                thread::sleep(BACKGROUND_RETRY);
            }
            Err(errno) => return Err(errno),
        }
    }
}
