//! The `rma` program: runs the ranks of an rma-async job, and checks a host for one.

mod doctor;
mod run;
mod transport;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs the ranks of an rma-async job, and checks a host for one
#[derive(Parser)]
#[command(name = "rma", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Doctor(doctor::Doctor),
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run(run) => run.execute(),
        Command::Doctor(doctor) => doctor.execute(),
    }
}
