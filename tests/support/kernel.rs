//! Signals, limits, users and CPU time.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{procfs, settles_at};

/// The exit status of a process that [`kill`] ended.
pub const KILLED: i32 = 128 + libc::SIGKILL;

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn kill(pid: u32) {
    signal(pid, Signal::KILL);
}

pub fn die() -> ! {
    kill(std::process::id());
    unreachable!("SIGKILL cannot be survived")
}

/// Returns when every thread of the process has stopped.
pub fn stop(pid: u32) {
    signal(pid, Signal::STOP);
    settles_at(true, || procfs::is_stopped(pid));
}

pub fn resume(pid: u32) {
    signal(pid, Signal::CONT);
}

/// Gives `signal` a handler that does nothing.
pub fn catch(signal: i32) {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: doing nothing is safe in a handler.
    unsafe { libc::signal(signal, ignore as *const () as libc::sighandler_t) };
}

pub fn handler_of(signal: i32) -> libc::sighandler_t {
    // SAFETY: zeros are a `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// A soft limit that is restored on drop.
#[must_use]
pub struct Limit(Resource, Rlimit);

impl Limit {
    pub fn set(resource: Resource, value: usize) -> Self {
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(value as u64), ..before }).unwrap();
        Self(resource, before)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        setrlimit(self.0, self.1).unwrap();
    }
}

/// Until the result is dropped, this process can open only `room` more files.
pub fn leave_room_for_files(room: usize) -> (Limit, Vec<File>) {
    let limit = Limit::set(Resource::Nofile, 256);
    let mut fillers: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    fillers.truncate(fillers.len() - room);
    (limit, fillers)
}

/// Sends `count` descriptors to the socket that it returns, where they wait until that is dropped.
pub fn send_files(count: usize) -> UnixStream {
    let ((sender, receiver), file) =
        (UnixStream::pair().unwrap(), File::open("/dev/null").unwrap());
    let files = vec![file.as_fd(); count];
    let mut space = vec![MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(count))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    sendmsg(sender, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
    receiver
}

/// Gives up root, if this process has it.
pub fn become_ordinary_user() {
    const NOBODY: u32 = 65534;
    if rustix::process::geteuid().is_root() {
        // SAFETY: neither call takes a pointer.
        let is_changed = unsafe { libc::setgid(NOBODY) == 0 && libc::setuid(NOBODY) == 0 };
        assert!(is_changed, "cannot give up root: {}", std::io::Error::last_os_error());
    }
}

/// Binds this thread, and those that it starts, to the first core that it may use.
pub fn use_one_core() {
    let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap());
    sched_setaffinity(None, &one).unwrap();
}

/// The bytes that have been allocated and not freed. Unlike the resident size, that does not grow as a
/// provider first touches its buffers.
pub fn malloc_held() -> usize {
    // SAFETY: it takes no argument.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

/// What all the threads of this process have used.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Checks that this process uses under 1% of a core for a second, and wakes for no timer.
pub async fn assert_sleeps() {
    const SPAN: Duration = Duration::from_secs(1);
    // Spinning for a moment after traffic is by design.
    tokio::time::sleep(SPAN / 10).await;
    let (sleeps, time) = (procfs::sleeps(), cpu_time());
    tokio::time::sleep(SPAN).await;
    let (time, sleeps) = (cpu_time() - time, procfs::sleeps() - sleeps);
    assert!(time < SPAN / 100 && sleeps < 20, "it used {time:?} and woke {sleeps} times");
}
