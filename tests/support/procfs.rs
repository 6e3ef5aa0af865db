//! What `/proc` says of a process.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

/// What this process holds of the system.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holdings {
    pub files: usize,
    pub threads: usize,
    pub shared_mappings: usize,
}

impl Holdings {
    /// The thread that dials ends just after its connection is there, so this waits for it.
    pub fn now() -> Self {
        let dials =
            |task: PathBuf| field(task.join("status"), "Name") == Some("rma-connect".into());
        super::settles_at(false, || entries("/proc/self/task").any(dials));
        Self {
            files: open_files("self").len(),
            threads: entries("/proc/self/task").count(),
            shared_mappings: shared_mappings().len(),
        }
    }
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).unwrap().flatten().map(|entry| entry.path())
}

fn field(status: impl AsRef<Path>, name: &str) -> Option<String> {
    let status = fs::read_to_string(status).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(Into::into)
}

/// What each descriptor of `process` refers to.
pub fn open_files(process: impl Display) -> Vec<String> {
    let targets = entries(format!("/proc/{process}/fd")).filter_map(|fd| fs::read_link(fd).ok());
    targets.map(|target| target.to_string_lossy().into_owned()).collect()
}

pub fn shared_mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(" rw-s ")).map(Into::into).collect()
}

/// A size of this process, such as `VmRSS`, in bytes.
pub fn memory(name: &str) -> usize {
    field("/proc/self/status", name).unwrap().parse::<usize>().unwrap() << 10
}

/// How often the threads of this process have gone to sleep.
pub fn sleeps() -> u64 {
    let of = |task: PathBuf| field(task.join("status"), "voluntary_ctxt_switches");
    entries("/proc/self/task").filter_map(of).map(|count| count.parse::<u64>().unwrap()).sum()
}

pub fn is_stopped(pid: u32) -> bool {
    entries(format!("/proc/{pid}/task"))
        .all(|task| field(task.join("status"), "State").is_none_or(|state| state == "T"))
}

pub fn has_ended(pid: u32) -> bool {
    field(format!("/proc/{pid}/status"), "State").is_none_or(|state| state == "Z")
}

/// The processes whose environment has `variable`, given as `NAME=value`.
pub fn processes_with(variable: &str) -> Vec<u32> {
    let matching = |process: PathBuf| {
        let pid = process.file_name()?.to_str()?.parse().ok()?;
        let environment = fs::read(process.join("environ")).ok()?;
        environment.split(|&byte| byte == 0).any(|pair| pair == variable.as_bytes()).then_some(pid)
    };
    entries("/proc").filter_map(matching).collect()
}

#[derive(Debug, PartialEq)]
pub struct TcpSocket {
    pub is_listening: bool,
    pub is_loopback: bool,
    pub port: u16,
    /// Its keep-alive timer runs.
    pub is_probed: bool,
    pub outlives_exec: bool,
}

/// The TCP sockets of this process.
pub fn tcp_sockets() -> Vec<TcpSocket> {
    let ours = open_files("self");
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines().skip(1))
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| ours.contains(&format!("socket:[{}]", row[9])))
        .map(|row| TcpSocket {
            is_listening: row[3] == "0A",
            is_loopback: row[1].starts_with("0100007F:"),
            port: u16::from_str_radix(row[1].rsplit(':').next().unwrap(), 16).unwrap(),
            is_probed: row[5].starts_with("02:"),
            outlives_exec: outlives_exec(row[9]),
        })
        .collect()
}

/// Whether a descriptor of this process for `inode` lacks close-on-exec.
fn outlives_exec(inode: &str) -> bool {
    let entries = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).any(|info| {
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let flags = field("flags:").and_then(|flags| i32::from_str_radix(flags, 8).ok());
        field("ino:") == Some(inode) && flags.is_some_and(|flags| flags & libc::O_CLOEXEC == 0)
    })
}

/// The abstract names of this process's Unix sockets.
pub fn unix_listeners() -> Vec<String> {
    let (ours, table) = (open_files("self"), fs::read_to_string("/proc/self/net/unix").unwrap());
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| ours.contains(&format!("socket:[{}]", row[6])))
        .filter_map(|row| Some(row.get(7)?.strip_prefix('@')?.into()))
        .collect()
}

pub fn parent_of(pid: u32) -> Option<u32> {
    field(format!("/proc/{pid}/status"), "PPid")?.parse().ok()
}
