//! The `rma` program: runs the ranks of an rma-async job, and checks a host for one.

mod doctor;
mod run;
mod transport;
mod words;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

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
    let words = words::tidy(&Cli::command(), std::env::args_os());
    match Cli::parse_from(words.unwrap_or_else(|error| error.exit())).command {
        Command::Run(run) => run.execute(),
        Command::Doctor(doctor) => doctor.execute(),
    }
}
