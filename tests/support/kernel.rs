//! Signals, limits, users, forks and CPU time.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};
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
    become_user(NOBODY);
}

/// As [`become_ordinary_user`]. Some limits count all the processes of a user, so a test of those takes its own `id`.
pub fn become_user(id: u32) {
    if rustix::process::geteuid().is_root() {
        // SAFETY: neither call takes a pointer.
        let is_changed = unsafe { libc::setgid(id) == 0 && libc::setuid(id) == 0 };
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

/// A child of `fork`. It is killed if this is dropped before it has ended.
#[must_use]
pub struct Forked(Option<Pid>);

/// Runs `body` in a child, which then ends as a program does. The parent keeps all that `body` borrows.
pub fn fork(body: impl FnOnce()) -> Forked {
    // SAFETY: the child has only this thread, and the C library's allocator works there.
    match unsafe { libc::fork() } {
        -1 => panic!("cannot fork: {}", std::io::Error::last_os_error()),
        0 => {
            // SAFETY: it takes no pointer. A child that hangs must not outlive its test for long.
            unsafe { libc::alarm(super::PATIENCE.as_secs() as u32 / 2) };
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            std::process::exit(outcome.is_err().into())
        }
        child => Forked(Pid::from_raw(child)),
    }
}

impl Forked {
    #[track_caller]
    pub fn succeeds(mut self) {
        let (_, status) = waitpid(self.0.take(), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0), "the child ended with {status:?}");
    }

    /// Lets it live on, and gives its process id.
    pub fn detach(mut self) -> u32 {
        self.0.take().unwrap().as_raw_nonzero().get() as u32
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|child| _ = kill_process(child, Signal::KILL));
    }
}

/// Has `command` start by `fork`, as it does with any `pre_exec`, and not by `posix_spawn`.
pub fn by_fork(command: &mut Command) -> &mut Command {
    // SAFETY: the closure does nothing.
    unsafe { command.pre_exec(|| Ok(())) }
}

/// Closes every descriptor but the standard three, as a daemon does.
pub fn close_all_files() {
    // SAFETY: the caller is a child of `fork`, which uses no descriptor of its test's again.
    (3..1024).for_each(|fd| _ = unsafe { libc::close(fd) });
}
