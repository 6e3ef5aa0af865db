//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum, value_parser};

use crate::build;
use crate::units::{parse_size, parse_time};

/// Measures the project beside MPI, holds the ratios against their limits, and writes JSON and plots.
///
/// The parts are targets, programs, sweep, overlap, progress, threads, runtime, encryption and waiting. With no words all
/// run, and with words that name no part, only targets. The status is 1 if a row is short or fails.
#[derive(Parser)]
#[command(name = "compare", bin_name = "scripts/compare", version)]
pub struct Args {
    /// Parts to run, and words that each row must have: `core`, `shm put-lat`, `sweep tcp 4k`
    pub words: Vec<String>,
    /// The column of the targets to hold the rows against
    #[arg(long, ignore_case = true, default_value = "floor")]
    pub against: Against,
    /// The turns that the contestants take
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pub repeats: u32,
    /// Another table of targets
    #[arg(long, value_name = "FILE")]
    pub targets: Option<PathBuf>,
    /// Other sizes for every part but targets and waiting, such as 8,4k,1MiB
    #[arg(long, value_delimiter = ',', value_parser = parse_some_bytes)]
    pub sizes: Vec<usize>,
    /// The pauses between messages in progress
    #[arg(long, value_delimiter = ',', value_parser = parse_time, default_value = "50us,500us,5ms")]
    pub pauses: Vec<Duration>,
    /// What the link in waiting adds each way
    #[arg(long, value_delimiter = ',', value_parser = parse_time, default_value = "0,100us,1ms")]
    pub delays: Vec<Duration>,
    /// The size of the NAS problems in waiting
    #[arg(long, ignore_case = true, default_value = "A", value_parser = ["S", "W", "A"])]
    pub class: String,
    /// Where the results and plots go [default: compare, in cargo's target directory]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run only MPI, and keep nothing
    #[arg(long)]
    pub peers_only: bool,
    /// Use the release binaries as they are
    #[arg(long)]
    pub no_build: bool,
    /// Print the rows that would run
    #[arg(long)]
    pub list: bool,
    /// Only draw the plots again, from results.json
    #[arg(long, conflicts_with_all = ["words", "list", "peers_only"])]
    pub redraw: bool,
    /// How this program calls itself, in a namespace, with a rank's command as the words.
    #[arg(long, hide = true, value_parser = parse_time)]
    pub over_link: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Against {
    Floor,
    Goal,
}

impl Args {
    pub fn out(&self) -> PathBuf {
        self.out.clone().unwrap_or_else(|| build::target().join("compare"))
    }
}

/// MPI's kernels take no size of zero.
pub fn parse_some_bytes(text: &str) -> Result<usize, String> {
    Some(parse_size(text)?).filter(|&size| size > 0).ok_or("a size must be at least 1".into())
}
