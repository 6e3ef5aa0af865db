//! Standard input, which belongs to rank 0.

use std::io::{self, IsTerminal, PipeWriter};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio::stdin;

/// Nothing tells a process that it is in the foreground again, so it retries while input waits.
const BACKGROUND_RETRY: Duration = Duration::from_millis(200);

pub fn input_for(rank: u32) -> io::Result<Stdio> {
    if rank != 0 {
        return Ok(Stdio::null());
    }
    if !stdin().is_terminal() {
        return Ok(Stdio::inherit());
    }
    // The ranks are outside the terminal's foreground group, so reading it would stop them.
    let (reader, writer) = io::pipe()?;
    rma_os::thread::spawn("rma-input", move || copy_terminal(&writer))?;
    Ok(reader.into())
}

/// Ends with the input, or when nobody is left to read the pipe.
fn copy_terminal(pipe: &PipeWriter) -> rustix::io::Result<()> {
    // This thread blocks SIGTTIN, so a read from the background fails instead of stopping the launcher.
    let terminal = stdin();
    let mut buffer = [0; 4096];
    loop {
        let mut fds =
            [PollFd::new(pipe, PollFlags::empty()), PollFd::new(&terminal, PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        let hung_up = fds[1].revents().contains(PollFlags::HUP);
        match rustix::io::read(terminal, &mut buffer) {
            Ok(0) => return Ok(()),
            Ok(len) => super::write_all(pipe.as_fd(), &buffer[..len])?,
            Err(Errno::INTR | Errno::AGAIN) => {}
            Err(Errno::IO) if !hung_up => thread::sleep(BACKGROUND_RETRY),
            Err(errno) => return Err(errno),
        }
    }
}
