//! Gives the ranks their output pipes, and directs the relays that empty them.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};
use rustix::stdio::{stderr, stdout};

use super::mailbox::Mailbox;
use super::relay::{self, Order, Report};
use crate::procfs::PipeId;

/// The reading ends, while the ranks are being started.
pub struct Pipes {
    /// `None` if output and error lead to the same place. A rank then has one pipe for both, which
    /// keeps their order, and a single writer keeps long lines whole.
    output: Option<Vec<PipeReader>>,
    error: Vec<PipeReader>,
}

impl Pipes {
    pub fn new() -> Self {
        Self { output: (identity(stdout()) != identity(stderr())).then(Vec::new), error: vec![] }
    }

    /// Gives the next rank's standard output and error.
    pub fn add(&mut self) -> io::Result<[Stdio; 2]> {
        let error = add_pipe(&mut self.error)?;
        let output = self.output.as_mut().map_or_else(|| error.try_clone(), add_pipe)?;
        Ok([output.into(), error.into()])
    }

    pub fn relay(self) -> io::Result<Output> {
        let mut output = Output {
            relays: vec![],
            pipes: vec![],
            writing: Arc::default(),
            reports: Mailbox::new()?,
            done: 0,
            error: None,
        };
        output.start_relay(self.error, stderr())?;
        if let Some(pipes) = self.output {
            output.start_relay(pipes, stdout())?;
        }
        Ok(output)
    }
}

fn identity(fd: impl AsFd) -> Option<PipeId> {
    rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino))
}

fn add_pipe(readers: &mut Vec<PipeReader>) -> io::Result<PipeWriter> {
    let (reader, writer) = io::pipe()?;
    ioctl_fionbio(&reader, true)?;
    readers.push(reader);
    Ok(writer)
}

/// The running relays. Readable when [`update`](Self::update) has news; no method blocks.
pub struct Output {
    /// The first writes to standard error.
    relays: Vec<Arc<Mailbox<Order>>>,
    /// A relay closes each of these when it has read it to its end.
    pipes: Vec<Weak<PipeReader>>,
    /// How many relays are inside a write.
    writing: Arc<AtomicUsize>,
    reports: Arc<Mailbox<Report>>,
    done: usize,
    error: Option<Errno>,
}

impl Output {
    /// Writes a line of the launcher's own to standard error.
    pub fn say(&self, message: impl Display) {
        self.relays[0].post(Order::Say(format!("rma: {message}")));
    }

    /// Has the relays write what is left, and end.
    pub fn finish(&self) {
        self.relays.iter().for_each(|relay| relay.post(Order::Finish));
    }

    pub fn update(&mut self) {
        for report in self.reports.take() {
            match report {
                Report::Failed(errno) => self.error = self.error.or(Some(errno)),
                Report::Finished => self.done += 1,
            }
        }
    }

    pub fn error(&self) -> Option<Errno> {
        self.error
    }

    /// The ranks' pipes that some process can still write to.
    pub fn open_pipes(&self) -> HashSet<PipeId> {
        let has_writer = |pipe: &Arc<PipeReader>| {
            let mut fds = [PollFd::new(pipe, PollFlags::empty())];
            retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))) == Ok(0)
        };
        self.pipes
            .iter()
            .filter_map(Weak::upgrade)
            .filter(has_writer)
            .filter_map(identity)
            .collect()
    }

    pub fn is_writing(&self) -> bool {
        self.writing.load(Relaxed) > 0
    }

    pub fn is_finished(&self) -> bool {
        self.done == self.relays.len()
    }

    fn start_relay(&mut self, pipes: Vec<PipeReader>, to: BorrowedFd<'static>) -> io::Result<()> {
        let (orders, reports) = (Mailbox::new()?, Arc::clone(&self.reports));
        self.relays.push(Arc::clone(&orders));
        let pipes: Vec<_> = pipes.into_iter().map(Arc::new).collect();
        self.pipes.extend(pipes.iter().map(Arc::downgrade));
        let writing = Arc::clone(&self.writing);
        rma_os::thread::spawn("rma-output", move || {
            relay::run(pipes, to, &orders, reports, writing)
        })
        .map(drop)
    }
}

impl AsFd for Output {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reports.as_fd()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.finish();
    }
}
