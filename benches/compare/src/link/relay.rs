//! One direction of the link. It delays packets, and neither limits their rate nor reorders them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZero;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::setpriority_process;
use rustix::thread::{gettid, set_current_timer_slack};

use super::host::MTU;
use crate::Result;

/// Relays until the process ends.
pub fn start(from: File, to: File, delay: Duration) -> Result<()> {
    thread::Builder::new().spawn(move || {
        if let Err(error) = relay(from, to, delay) {
            eprintln!("compare: the link has failed: {error}");
        }
    })?;
    Ok(())
}

fn relay(mut from: File, mut to: File, delay: Duration) -> Result<()> {
    // The ranks may have all the cores, and a wire does not wait for them. Only root may ask this.
    let _ = setpriority_process(Some(gettid()), -20);
    set_current_timer_slack(NonZero::new(1))?;
    let (mut held, mut buffer) = (VecDeque::<(Instant, Vec<u8>)>::new(), vec![0; MTU]);
    loop {
        let wait = held.front().map(|(due, _)| due.saturating_duration_since(Instant::now()));
        let wait = wait.map(Timespec::try_from).transpose()?;
        if retry_on_intr(|| poll(&mut [PollFd::new(&from, PollFlags::IN)], wait.as_ref()))? > 0 {
            let len = from.read(&mut buffer)?;
            held.push_back((Instant::now() + delay, buffer[..len].into()));
        }
        let now = Instant::now();
        for (_, packet) in held.drain(..held.partition_point(|&(due, _)| due <= now)) {
            to.write_all(&packet)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn packets_arrive_whole_and_in_order() {
        let ((sender, from), (to, receiver)) =
            (UnixDatagram::pair().unwrap(), UnixDatagram::pair().unwrap());
        start(OwnedFd::from(from).into(), OwnedFd::from(to).into(), Duration::from_millis(1))
            .unwrap();
        let (packets, mut buffer) = ([vec![1; MTU], vec![2], vec![3; 1500]], vec![0; MTU + 1]);
        for packet in &packets {
            sender.send(packet).unwrap();
        }
        for packet in &packets {
            let len = receiver.recv(&mut buffer).unwrap();
            assert_eq!(buffer[..len], *packet);
        }
    }
}
