//! What `/proc` says of other processes. One that ends meanwhile, or may not be read, is left out.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs, process};

/// Tells a pipe or a FIFO from all others.
pub type PipeId = (u64, u64);

pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// In clock ticks since boot.
    pub started: u64,
    name: String,
    state: char,
    flags: u32,
    threads: u32,
}

/// A descriptor of a pipe or a FIFO.
pub struct PipeEnd {
    pub pipe: PipeId,
    pub can_write: bool,
}

/// This process and all live ones. `None` if `/proc` is missing or is another PID namespace's.
pub fn processes() -> Option<(Process, Vec<Process>)> {
    let this = Process::read("/proc/self".as_ref())?;
    if u32::try_from(this.pid) != Ok(process::id()) {
        return None;
    }
    let all = entries("/proc".into()).filter_map(|directory| Process::read(&directory));
    // A process whose first thread alone has ended looks like a zombie.
    Some((this, all.filter(|it| !"ZX".contains(it.state) || it.threads > 1).collect()))
}

/// Whether the kernel has begun to tear down the process `pid`.
pub fn is_exiting(pid: i32) -> bool {
    Process::read(format!("/proc/{pid}").as_ref())
        .is_some_and(|process| process.flags & libc::PF_EXITING as u32 != 0)
}

impl Process {
    fn read(directory: &Path) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(directory.join("stat")).ok()?))
    }

    /// See `proc_pid_stat(5)`. The name may hold anything, parentheses too.
    fn parse(stat: &str) -> Option<Self> {
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        let field = |number: usize| fields.get(number - 3);
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.into(),
            state: field(3)?.parse().ok()?,
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            session: field(6)?.parse().ok()?,
            flags: field(9)?.parse().ok()?,
            threads: field(20)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
        })
    }

    /// Whether one of its threads is running, or waiting for a disk, at this moment.
    pub fn is_busy(&self) -> bool {
        let threads = entries(format!("/proc/{}/task", self.pid).into());
        threads.filter_map(|thread| Self::read(&thread)).any(|thread| "RD".contains(thread.state))
    }

    pub fn pipe_ends(&self) -> Vec<PipeEnd> {
        let end = |fd: PathBuf| {
            let file = fs::metadata(&fd).ok().filter(|file| file.file_type().is_fifo())?;
            // The link's own permissions tell how the file was opened.
            let can_write = fs::symlink_metadata(&fd).ok()?.mode() & libc::S_IWUSR != 0;
            Some(PipeEnd { pipe: (file.dev(), file.ino()), can_write })
        };
        entries(format!("/proc/{}/fd", self.pid).into()).filter_map(end).collect()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name.escape_debug(), self.pid)
    }
}

/// The entries of `directory` whose names are numbers.
fn entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit))
        .map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat = "7 (a) R (\n) S 1 2 3 0 -1 0 0 0 0 0 0 0 0 0 20 0 4 0 99 0\n";
        let process = Process::parse(stat).unwrap();
        assert_eq!(process.to_string(), r"a) R (\n (pid 7)");
        let Process { state, parent, group, session, threads, started, .. } = process;
        assert_eq!((state, parent, group, session, threads, started), ('S', 1, 2, 3, 4, 99));
    }
}
