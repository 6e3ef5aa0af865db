//! A progress bar. A rank's own streams are pipes, so it draws on the terminal of its launcher.

use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::os::unix::process::parent_id;

const WIDTH: usize = 30;
const CLEAR: &str = "\r\x1b[K";

pub struct Bar {
    terminal: Option<File>,
    done: usize,
    total: usize,
}

/// The standard error of this process or of its parent, if that is a terminal.
fn terminal() -> Option<File> {
    [std::process::id(), parent_id()].into_iter().find_map(|process| {
        let path = fs::read_link(format!("/proc/{process}/fd/2")).ok()?;
        let file = path.starts_with("/dev").then(|| File::options().write(true).open(path))?;
        file.ok().filter(File::is_terminal)
    })
}

impl Bar {
    pub fn new(total: usize, is_shown: bool) -> Self {
        Self { terminal: is_shown.then(terminal).flatten(), done: 0, total }
    }

    /// Shows that the next of the steps has begun.
    pub fn begin(&mut self, step: &str) {
        let filled = "#".repeat(WIDTH * self.done / self.total);
        self.draw(&format!("[{filled:WIDTH$}] {}/{} {step}", self.done, self.total));
        self.done += 1;
    }

    fn draw(&mut self, line: &str) {
        if let Some(terminal) = &mut self.terminal {
            // The measurement goes on without a terminal.
            let _ = terminal.write_all(format!("{CLEAR}{line}").as_bytes());
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.draw("");
    }
}
