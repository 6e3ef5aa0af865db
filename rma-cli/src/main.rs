//! The `rma` program: runs the ranks of an rma-async job.

mod run;
mod transport;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs the ranks of an rma-async job
#[derive(Parser)]
#[command(name = "rma", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run(run) => run.execute(),
    }
}
