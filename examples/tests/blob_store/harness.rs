//! A server with a directory for its clients' files.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use indicatif::ProgressBar;
use rma_async::{Endpoint, Transport};

use super::client::Connection;
use super::process::{Process, succeeded};
use super::protocol::{CHUNK, IN_FLIGHT, Result};
use crate::programs::{built, watched};

pub const ADDRESS: &str = "BLOB_STORE_ADDRESS";

/// More than a client holds at once, so one that is held up by a pipe is in the middle of its transfer.
pub const LONG: usize = (IN_FLIGHT + 4) * CHUNK;

#[derive(Clone, Copy, PartialEq)]
pub enum Over {
    Shm,
    Tcp,
    Fabric,
}

impl Over {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Fabric => "fabric",
        }
    }

    pub fn watched(self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = watched(program);
        command.env("RMA_TRANSPORT", self.name()).env("RMA_PROVIDER", "tcp");
        command.env("FI_OFI_RXM_MSG_RX_SIZE", "128").env_remove(ADDRESS);
        // The clients within this process obey it, and both sides need the same version.
        command.envs(std::env::var_os("RMA_LIBFABRIC").map(|file| ("RMA_LIBFABRIC", file)));
        command
    }

    pub fn command(self, args: &[&str]) -> Command {
        let mut command = self.watched(program());
        command.args(args);
        command
    }
}

pub fn program() -> PathBuf {
    built("examples/blob-store")
}

/// Bytes that differ with the seed, and from one chunk to the next.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        *word = (!(seed << 40) ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
    }
    bytes.truncate(len);
    bytes
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let watched = async { tokio::time::timeout(Duration::from_secs(120), work).await };
    runtime.block_on(watched).expect("it hangs")
}

pub struct Store {
    pub server: Process,
    pub address: String,
    over: Over,
    directory: PathBuf,
    endpoint: OnceLock<Endpoint>,
}

impl Store {
    pub fn start(over: Over, options: &[&str]) -> Self {
        Self::start_by(over, over.command(&[]), options)
    }

    /// `command` runs the program, with the arguments that are added to it.
    pub fn start_by(over: Over, mut command: Command, options: &[&str]) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let mut server =
            Process::start(command.args(["serve", "--listen", "127.0.0.1:0"]).args(options));
        let mut line = String::new();
        BufReader::new(server.pipes().stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("rma://127.0.0.1:"), "{line}: {:?}", server.finish());
        let name = format!("blobs {} {}", std::process::id(), STARTED.fetch_add(1, Relaxed));
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&directory).unwrap();
        let address = line.strip_suffix('\n').unwrap().into();
        Self { server, address, over, directory, endpoint: OnceLock::new() }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.join(file)
    }

    pub fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.directory).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// A client in the directory.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.over.command(args);
        command.env(ADDRESS, &self.address).current_dir(&self.directory);
        // However long the blob, a client needs little.
        command.env("RMA_HEAP_LIMIT", "24m");
        command
    }

    pub fn run(&self, args: &[&str]) -> Output {
        self.command(args).output().unwrap()
    }

    /// A put that has had all of `start`, and waits for more on its input.
    pub fn begin_put(&self, key: &str, start: &[u8]) -> Process {
        let mut client = Process::start(&mut self.command(&["put", key, "/dev/stdin"]));
        let written = client.pipes().stdin.as_mut().unwrap().write_all(start);
        assert!(written.is_ok(), "{:?}", client.finish());
        client
    }

    /// A get whose output is full, but for the first byte, which has been taken.
    pub fn begin_get(&self, key: &str) -> Process {
        let mut client = Process::start(&mut self.command(&["get", key, "/dev/stdout"]));
        let read = client.pipes().stdout.as_mut().unwrap().read_exact(&mut [0]);
        assert!(read.is_ok(), "{:?}", client.finish());
        client
    }

    /// That of the clients within this process. They spare the time that each new one takes to load libfabric.
    pub fn endpoint(&self) -> &Endpoint {
        self.endpoint.get_or_init(|| {
            let transport: Transport = self.over.name().parse().unwrap();
            Endpoint::builder().transport(transport).provider("tcp").endpoint().unwrap()
        })
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(self.endpoint(), &self.address.parse().unwrap()).await.unwrap()
    }

    pub fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let file = self.path("to put");
        fs::write(&file, bytes).unwrap();
        let put = async { self.connect().await.put(key, &file, ProgressBar::hidden()).await };
        let outcome = block_on(put);
        fs::remove_file(file).unwrap();
        outcome
    }

    pub fn get(&self, key: &str) -> Result<Vec<u8>> {
        let file = self.path("got");
        block_on(async { self.connect().await.get(key, &file, ProgressBar::hidden()).await })?;
        let bytes = fs::read(&file).unwrap();
        fs::remove_file(file).unwrap();
        Ok(bytes)
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        block_on(async { self.connect().await.delete(key).await })
    }

    pub fn list(&self) -> String {
        String::from_utf8(succeeded(self.run(&["list"]))).unwrap()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.directory);
    }
}
