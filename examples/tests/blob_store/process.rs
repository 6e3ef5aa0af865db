//! A program that runs under the watchdog, and what it said.

use std::fs;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// Waits for what another process does in its own time.
#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let watchdog = Instant::now() + Duration::from_secs(60);
    while !is_so() {
        assert!(Instant::now() < watchdog, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> Vec<u8> {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.is_empty(), "{}: {errors}", output.status);
    output.stdout
}

#[track_caller]
pub fn assert_fails(output: Output, status: i32, cause: &str) -> String {
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(status), "{}: {errors}", output.status);
    assert!(errors.contains(cause), "{errors} does not say {cause:?}");
    errors
}

/// It is killed when this is dropped.
pub struct Process(Option<Child>);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(Some(command.spawn().unwrap()))
    }

    pub fn pipes(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    /// That of the program, which must have shown that it runs, and not of its watchdog.
    fn id(&self) -> i32 {
        let watchdog = self.0.as_ref().unwrap().id();
        let children = fs::read_to_string(format!("/proc/{watchdog}/task/{watchdog}/children"));
        children.unwrap().trim().parse().expect("the program has ended")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.id()).unwrap(), signal).unwrap();
    }

    pub fn stop(&self) {
        self.signal(Signal::STOP);
        eventually("it stops", || self.fact("status", "State:")[0] == "T");
    }

    /// The words after `label` in one of its files in `/proc`.
    pub fn fact(&self, file: &str, label: &str) -> Vec<String> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.id())).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        line.split_whitespace().map(Into::into).collect()
    }

    pub fn resident_bytes(&self) -> usize {
        self.fact("status", "VmRSS:")[0].parse::<usize>().unwrap() << 10
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    /// Closes its input, and waits for its end.
    pub fn finish(&mut self) -> Output {
        self.0.take().unwrap().wait_with_output().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(watchdog) = &mut self.0 {
            // The watchdog leads a group of the two, unless it has only just started.
            _ = kill_process_group(Pid::from_child(watchdog), Signal::KILL);
            _ = watchdog.kill();
            _ = watchdog.wait();
        }
    }
}
