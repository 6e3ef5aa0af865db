//! `rma run`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use rma_launch::{Job, MAX_RANKS};

use crate::transport;

/// Run a program as several ranks on this machine
///
/// Each rank finds its number in RMA_RANK and the number of ranks in RMA_SIZE. Input goes to rank
/// 0, output is forwarded in whole lines, and signals go to every rank. The exit status is that of
/// the first rank to fail, or 128 plus the number of the signal that killed it. If the job does not
/// start, it is 2 for bad usage, 127 if the program is not found, 126 if it cannot be run, or else 1.
#[derive(clap::Args)]
pub struct Run {
    /// The number of ranks; -np is the same
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true, value_parser = count)]
    ranks: u32,

    /// How the ranks reach each other: auto, shm, tcp or fabric [default: $RMA_TRANSPORT, or auto]
    #[arg(long)]
    transport: Option<OsString>,

    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self) -> ExitCode {
        let mut words = self.command.into_iter();
        let program = words.next().expect("the argument is required");
        let transport = match transport::choose(self.transport) {
            Ok(transport) => transport,
            Err(error) => return fail(error, 2),
        };
        let job = Job::new(program, self.ranks).args(words).keep_going(self.keep_going);
        match job.env(transport::VARIABLE, transport).run() {
            Ok(exit) => exit.end_process(),
            Err(error) => fail(&error, error.exit_status()),
        }
    }
}

fn count(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("choose a whole number from 1 to {MAX_RANKS}"))
}

fn fail(error: impl std::fmt::Display, status: u8) -> ExitCode {
    // The status still tells if standard error cannot be written.
    let _ = writeln!(io::stderr(), "rma: {error}");
    status.into()
}
