//! Hides communication behind computation.
//!
//! Rank 0 holds an image. The other ranks turn it into linear light, tile by tile, writing into
//! memory that they allocate at rank 0. They do so once awaiting each transfer at once, and once
//! fetching the next tile and storing the last while they compute on the current one.

mod holder;
mod image;
mod timeline;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rma_async::{ErrorKind, World};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Message tags.
const IMAGE: u64 = 0;
const LIGHT: u64 = 1;
const SUMMARY: u64 = 2;
const TIMELINE: u64 = 3;

/// Each way is run once to fault pages in, and then timed this many times. The median counts.
const PASSES: usize = 9;
/// They take turns, so that a change in the machine's speed reaches both.
const WAYS: [Way; 2] = [Way::Blocking, Way::Overlapped];

#[derive(Clone, Copy)]
enum Way {
    Blocking,
    Overlapped,
}

/// Runs a tiled computation with and without overlap. Without a launcher it starts two ranks.
#[derive(Parser)]
struct Args {
    /// Take the pixels from this file, a byte each, instead of generating them
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// Generate a small image, for a quick run
    #[arg(long, conflicts_with = "file")]
    small: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

async fn run(args: Args) -> Result<()> {
    let world = World::init_or_spawn(2).await?;
    if world.size() < 2 {
        return Err(
            "this needs two ranks or more: one holds the image, and the others work on it".into()
        );
    }
    if world.rank() == 0 {
        let outcome = holder::run(&world, &args).await;
        let closed = world.close().await;
        return outcome.and(Ok(closed?));
    }
    match worker::run(&world).await {
        // Rank 0 closes early only when it has an error of its own to report.
        Err(error) if error.kind() != ErrorKind::Closed => Err(error.into()),
        _ => Ok(world.close().await?),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("overlap: {error}");
            ExitCode::FAILURE
        }
    }
}
