//! The thread that copies one pipe of each rank to one stream of the launcher.

use std::io::PipeReader;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, ioctl_fionread, retry_on_intr};

use super::lines::Lines;
use super::mailbox::Mailbox;

/// How long killed stragglers get to close their pipes. One that left the group never does.
const TIME_TO_CLOSE: Duration = Duration::from_millis(200);
const CHUNK: usize = 64 * 1024;

pub enum Order {
    /// Write a line of the launcher's own, after what the ranks have written so far.
    Say(String),
    Finish,
}

pub enum Report {
    /// Further output is discarded.
    Failed(Errno),
    Finished,
}

struct Stream {
    pipe: Arc<PipeReader>,
    lines: Lines,
    open: bool,
}

struct Sink {
    fd: BorrowedFd<'static>,
    reports: Arc<Mailbox<Report>>,
    writing: Arc<AtomicUsize>,
    failed: bool,
    mid_line: bool,
    /// Moves forward by the time spent writing: a slow reader is no pause in a rank's line.
    epoch: Instant,
}

pub fn run(
    pipes: Vec<Arc<PipeReader>>,
    fd: BorrowedFd<'static>,
    orders: &Mailbox<Order>,
    reports: Arc<Mailbox<Report>>,
    writing: Arc<AtomicUsize>,
) {
    let mut sink =
        Sink { fd, reports, writing, failed: false, mid_line: false, epoch: Instant::now() };
    let streams =
        pipes.into_iter().map(|pipe| Stream { pipe, lines: Lines::default(), open: true });
    if let Err(errno) = copy(streams.collect(), &mut sink, orders) {
        sink.reports.post(Report::Failed(errno));
    }
    sink.reports.post(Report::Finished);
}

fn copy(mut streams: Vec<Stream>, sink: &mut Sink, orders: &Mailbox<Order>) -> Result<()> {
    let buffer = &mut vec![0; CHUNK];
    let mut finish_at: Option<Instant> = None;
    while finish_at.is_none_or(|time| !streams.is_empty() && Instant::now() < time) {
        let pauses = streams.iter().filter_map(|stream| stream.lines.deadline());
        let pause = pauses.min().map(|deadline| deadline.saturating_sub(sink.now()));
        let finish = finish_at.map(|time| time.saturating_duration_since(Instant::now()));
        let (ready, ordered) = wait(&streams, orders, pause.into_iter().chain(finish).min())?;
        let now = sink.now();
        for (stream, ready) in streams.iter_mut().zip(ready) {
            if ready {
                stream.read(buffer, sink)?;
            } else if stream.lines.deadline().is_some_and(|deadline| deadline <= now) {
                sink.write(&stream.lines.take());
            }
        }
        for order in if ordered { orders.take() } else { vec![] } {
            match order {
                Order::Say(line) => {
                    streams.iter_mut().try_for_each(|stream| stream.catch_up(buffer, sink))?;
                    let separator = if sink.mid_line { "\n" } else { "" };
                    sink.write(format!("{separator}{line}\n").as_bytes());
                }
                Order::Finish => finish_at = Some(Instant::now() + TIME_TO_CLOSE),
            }
        }
        streams.retain(|stream| stream.open);
    }
    for stream in &mut streams {
        stream.catch_up(buffer, sink)?;
        sink.write(&stream.lines.take());
    }
    Ok(())
}

/// Tells which streams are ready, and whether there are orders.
fn wait(
    streams: &[Stream],
    orders: &Mailbox<Order>,
    timeout: Option<Duration>,
) -> Result<(Vec<bool>, bool)> {
    let mut fds: Vec<_> = streams.iter().map(|s| PollFd::new(&s.pipe, PollFlags::IN)).collect();
    fds.push(PollFd::new(orders, PollFlags::IN));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    let mut ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
    let ordered = ready.pop() == Some(true);
    Ok((ready, ordered))
}

impl Stream {
    /// Reads once; gives 0 if the pipe is empty or closed.
    fn read(&mut self, buffer: &mut [u8], sink: &mut Sink) -> Result<usize> {
        let len = match rustix::io::read(&self.pipe, &mut *buffer) {
            Err(Errno::AGAIN) => return Ok(0),
            result => result?,
        };
        self.open = len > 0;
        let ready = match len {
            0 => self.lines.take(),
            _ => self.lines.push(&buffer[..len], sink.now()),
        };
        sink.write(&ready);
        Ok(len)
    }

    /// Reads what is in the pipe now and its end, if that follows, but not an endless flood.
    fn catch_up(&mut self, buffer: &mut [u8], sink: &mut Sink) -> Result<()> {
        let waiting = ioctl_fionread(&self.pipe)?;
        let mut done = 0;
        while done <= waiting {
            match self.read(buffer, sink)? {
                0 => break,
                len => done += len as u64,
            }
        }
        Ok(())
    }
}

impl Sink {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn write(&mut self, bytes: &[u8]) {
        if self.failed || bytes.is_empty() {
            return;
        }
        let start = Instant::now();
        self.writing.fetch_add(1, Relaxed);
        if let Err(errno) = super::write_all(self.fd, bytes) {
            self.failed = true;
            self.reports.post(Report::Failed(errno));
        }
        self.writing.fetch_sub(1, Relaxed);
        self.epoch += start.elapsed();
        self.mid_line = !bytes.ends_with(b"\n");
    }
}
