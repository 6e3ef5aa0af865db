//! A store of named blobs in a server's memory, and its clients. It needs no launcher.
//!
//! Typed calls say what to do, and whoever receives the data reads it from the other's memory. So neither
//! side can write the other's memory, and a client that dies leaves nothing half done.

mod address;
mod client;
mod protocol;
mod server;
mod signals;
mod units;

use std::io::{BufWriter, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rma_async::Endpoint;

use client::Connection;
use protocol::Result;
use signals::Signals;

/// Keeps files in a server's memory. Clients find it by BLOB_STORE_ADDRESS, which holds what it has
/// printed. RMA_TRANSPORT chooses how they travel: auto, shm, tcp or fabric.
#[derive(Parser)]
#[command(name = "blob-store")]
enum Command {
    /// Print the address for clients, and serve them until INT or TERM
    Serve(server::Options),
    /// Store FILE, which may be a pipe, in place of what KEY had
    Put {
        #[command(flatten)]
        entry: Entry,
        file: PathBuf,
    },
    /// Write what KEY has to FILE
    Get {
        #[command(flatten)]
        entry: Entry,
        file: PathBuf,
    },
    /// Print each key, a tab and its size in bytes; a key's \, tabs and line ends are escaped
    List,
    /// Remove KEY, and free its room
    Delete(Entry),
}

#[derive(Args)]
struct Entry {
    /// Any UTF-8 of up to 1024 bytes
    #[arg(allow_hyphen_values = true)]
    key: String,
}

fn progress_bar() -> ProgressBar {
    if !std::io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    ProgressBar::no_length()
        .with_style(style.expect("the template is well formed"))
        .with_finish(ProgressFinish::Abandon)
}

fn print(entries: &[(String, u64)]) -> std::io::Result<()> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    for (key, size) in entries {
        let key = key.replace('\\', r"\\").replace('\t', r"\t");
        writeln!(out, "{}\t{size}", key.replace('\n', r"\n").replace('\r', r"\r"))?;
    }
    out.flush()
}

async fn connect() -> Result<Connection> {
    let address = address::from_env()?;
    Connection::open(&Endpoint::new()?, &address).await
}

async fn run(command: Command) -> Result<()> {
    let mut signals = Signals::catch()?;
    match command {
        Command::Serve(options) => server::run(options, signals).await,
        Command::Put { entry: Entry { key }, file } => {
            let put = async { connect().await?.put(&key, &file, progress_bar()).await };
            signals.interrupt(put).await
        }
        Command::Get { entry: Entry { key }, file } => {
            let get = async { connect().await?.get(&key, &file, progress_bar()).await };
            signals.interrupt(get).await
        }
        Command::Delete(Entry { key }) => {
            signals.interrupt(async { connect().await?.delete(&key).await }).await
        }
        Command::List => {
            let list = async {
                let entries = connect().await?.list().await?;
                match tokio::task::spawn_blocking(move || print(&entries)).await? {
                    // A reader such as `head` has had all that it wants.
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
                    other => Ok(other.map_err(|error| format!("cannot print the list: {error}"))?),
                }
            };
            signals.interrupt(list).await
        }
    }
}

/// An error may repeat an argument, and that may be a mangled address.
fn without_secrets(mut text: String) -> String {
    for argument in std::env::args_os() {
        let argument = argument.to_string_lossy();
        let secret = argument.split_once("://").and_then(|(_, rest)| rest.split_once('/'));
        if let Some((_, secret)) = secret.filter(|(_, secret)| !secret.trim().is_empty()) {
            text = text.replace(&format!("/{}", secret.trim()), "/SECRET");
        }
    }
    text
}

fn main() -> ExitCode {
    if let Err(error) = address::check_arguments() {
        eprintln!("blob-store: {error}");
        return ExitCode::from(2);
    }
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            eprint!("{}", without_secrets(error.to_string()));
            return ExitCode::from(2);
        }
    };
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        // A thread may be blocked on a pipe that nobody serves.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprint!("{}", without_secrets(format!("blob-store: {error}\n")));
            ExitCode::FAILURE
        }
    }
}
