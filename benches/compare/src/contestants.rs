//! Gets both sides ready, and runs one contestant once.

use std::env;
use std::process::{Command, Output};

use crate::args::Args;
use crate::isolate::Isolation;
use crate::peers::{self, Library};
use crate::row::{Part, Row};
use crate::{Result, build, measure, process};

pub struct Contestants {
    isolation: Isolation,
}

impl Contestants {
    pub fn prepare(rows: &[Row], args: &Args) -> Result<Self> {
        for library in Library::ALL {
            let competes = rows
                .iter()
                .flat_map(Row::peers)
                .filter_map(peers::setup)
                .any(|setup| setup.library == library);
            if competes {
                library.install()?;
                library.compile_kernels()?;
            }
        }
        let isolation = Isolation::find()?;
        if !args.peers_only {
            if !args.no_build {
                build::build(rows)?;
            }
            build::check(rows)?;
        }
        Ok(Self { isolation })
    }

    pub fn run(&self, who: &str, row: &Row) -> Result<Output> {
        let seconds = if matches!(row.part, Part::Threads | Part::Waiting) { 300 } else { 30 };
        let mut command = self.isolation.command(seconds);
        match peers::setup(who) {
            Some(setup) => setup.launch(&mut command, row),
            None => launch_ours(&mut command, row)?,
        }
        if let Some(size) = row.size {
            command.args([measure::kernel(who, row), &size.to_string()]);
        }
        // In these parts the contestants are settings of ours.
        match row.part {
            Part::Progress => command.env("RMA_PROGRESS_MODE", who).args(["--pause", &time(row)]),
            Part::Runtime => command.args(["--runtime", who, "--percentiles"]),
            Part::Encryption => command.env("RMA_ENCRYPTION", who),
            Part::Waiting => {
                command.env("RMA_PROGRESS_PLACE", who).args(["--json", "--class"]).args(&row.group)
            }
            Part::Targets | Part::Programs | Part::Sweep | Part::Overlap | Part::Threads => {
                &mut command
            }
        };
        process::output(&mut command)
    }
}

fn time(row: &Row) -> String {
    format!("{}ns", row.time_ns.unwrap_or(0))
}

fn launch_ours(command: &mut Command, row: &Row) -> Result<()> {
    if row.part == Part::Waiting {
        command.arg(env::current_exe()?).args(["--over-link", &time(row), "--"]);
    } else {
        command.arg(build::release("rma")).args(build::launcher_args(row.transport));
    }
    command.arg(build::program(row));
    Ok(())
}
