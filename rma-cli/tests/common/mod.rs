//! Drives the `rma` program. Every wait has a watchdog.

#![allow(dead_code, reason = "each test file uses a part")]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};

pub const RMA: &str = env!("CARGO_BIN_EXE_rma");
const WATCHDOG: Duration = Duration::from_secs(60);

/// `rma` with the words of `args`.
pub fn rma(args: &str) -> Command {
    let mut command = piped(RMA);
    command.args(args.split_whitespace());
    command
}

/// `rma run OPTIONS -- sh -c SCRIPT`.
pub fn ranks(options: &str, script: &str) -> Command {
    let mut command = rma(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

/// A script in which `$0` is `rma`.
pub fn shell(script: &str) -> Command {
    let mut command = piped("sh");
    command.args(["-c", script, RMA]);
    command
}

pub fn piped(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_remove("RMA_TRANSPORT");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` if the launcher has died of a signal.
    pub status: Option<i32>,
    pub signal: Option<Signal>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn all(&self) -> (i32, &str, &str) {
        (self.status.expect("the launcher was killed"), &self.stdout, &self.stderr)
    }

    /// The signal that the launcher has died of, and its errors.
    pub fn death(&self) -> (Option<Signal>, &str) {
        (self.signal, &self.stderr)
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

pub struct Running {
    pub child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stdout: lines(child.stdout.take()), stderr: lines(child.stderr.take()), child }
    }

    pub fn line(&self) -> String {
        self.stdout.recv_timeout(WATCHDOG).expect("no line came").trim_end().to_owned()
    }

    pub fn error_line(&self) -> String {
        self.stderr.recv_timeout(WATCHDOG).expect("no line came").trim_end().to_owned()
    }

    /// The process ids on the next `lines` lines.
    pub fn pids(&self, lines: usize) -> Vec<Pid> {
        let text = (0..lines).map(|_| self.line()).collect::<Vec<_>>().join(" ");
        text.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn finish(mut self) -> Outcome {
        eventually("the launcher exits", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        let signal = status.signal().and_then(Signal::from_named_raw);
        Outcome {
            status: status.code(),
            signal,
            stdout: rest(&self.stdout),
            stderr: rest(&self.stderr),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn lines(stream: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    if let Some(mut stream) = stream.map(BufReader::new) {
        thread::spawn(move || {
            let mut line = String::new();
            while stream.read_line(&mut line).unwrap() > 0 {
                let _ = sender.send(std::mem::take(&mut line));
            }
        });
    }
    receiver
}

fn rest(lines: &Receiver<String>) -> String {
    let mut text = String::new();
    loop {
        match lines.recv_timeout(WATCHDOG) {
            Ok(line) => text += &line,
            Err(RecvTimeoutError::Disconnected) => return text,
            Err(RecvTimeoutError::Timeout) => panic!("a stream stays open after {text:?}"),
        }
    }
}

/// The end that a person types at, and the end that programs use.
pub fn pseudo_terminal() -> (File, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let near = pty::openpt(flags).unwrap();
    pty::unlockpt(&near).unwrap();
    let far = pty::ioctl_tiocgptpeer(&near, flags).unwrap();
    (near.into(), far.into())
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < WATCHDOG, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The state letter of `ps`, or `None` for a dead process.
pub fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

pub fn await_death(pids: &[Pid]) {
    eventually("the processes are dead", || pids.iter().all(|&pid| state(pid).is_none()));
}

pub fn await_stop(pids: &[Pid]) {
    eventually("the processes stop", || pids.iter().all(|&pid| state(pid) == Some('T')));
}
