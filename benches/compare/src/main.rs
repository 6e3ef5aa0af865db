//! Measures the project beside MPI in one run, holds the ratios against their limits, and plots them.
//!
//! `plan` lists the rows, `measure` has their contestants take turns, `judge` reads the turns,
//! `results` keeps them, and `plot` draws them.

mod args;
mod build;
mod contestants;
mod isolate;
mod judge;
mod link;
mod machine;
mod measure;
mod peers;
mod plan;
mod plot;
mod process;
mod record;
mod results;
mod row;
mod targets;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use args::Args;
use contestants::Contestants;
use judge::Status;
use results::{Results, Run};
use row::Row;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn say(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// Measures and prints `rows`, and tells whether all hold. `keep` gets each that has figures.
fn compare(
    rows: &[Row],
    args: &Args,
    contestants: &Contestants,
    mut keep: impl FnMut(record::Record) -> Result<()>,
) -> Result<bool> {
    let (parts, mut all_hold): (Vec<_>, _) =
        (rows.chunk_by(|a, b| a.part == b.part).collect(), true);
    for part in &parts {
        if parts.len() > 1 {
            say(format_args!("# {}", part[0].part))?;
        }
        let mut statuses = Vec::new();
        for row in *part {
            let (status, report) =
                match measure::turns(row, args.repeats, |who| contestants.run(who, row)) {
                    Ok(record) => {
                        let verdict = judge::verdict(&record, args.against);
                        keep(record)?;
                        verdict
                    }
                    Err(error) => (Status::Error, error.to_string()),
                };
            say(judge::line(row, status, &report))?;
            all_hold &= !status.is_failure();
            statuses.push((row, status));
        }
        say(judge::summary(&statuses))?;
    }
    Ok(all_hold)
}

fn draw(results: &Results, args: &Args) -> Result<()> {
    let files = plot::draw_all(results, &args.out())?;
    eprintln!("{} has {} {}", args.out().display(), results::FILE, files.join(" "));
    Ok(())
}

fn run(args: &Args) -> Result<bool> {
    if let Some(delay) = args.over_link {
        return link::run(delay, &args.words).map(|()| true);
    }
    if args.redraw {
        return draw(&Results::load(&args.out())?, args).map(|()| true);
    }
    let rows = plan::rows(args)?;
    if args.list {
        let line =
            |row: &Row| format!("{:9}{:29}{}", row.part, row.name(), row.contestants.join(" "));
        return rows.iter().try_for_each(|row| say(line(row))).map(|()| true);
    }
    if args.peers_only {
        return compare(&rows, args, &Contestants::prepare(&rows, args)?, |_| Ok(()));
    }
    let mut results = Results::load_or_default(&args.out())?;
    let contestants = Contestants::prepare(&rows, args)?;
    results.runs.push(Run { machine: machine::describe(), records: Vec::new() });
    let all_hold = compare(&rows, args, &contestants, |record| {
        results.add(record);
        results.save(&args.out())
    })?;
    if results.runs.last().is_some_and(|run| !run.records.is_empty()) {
        draw(&results, args)?;
    }
    Ok(all_hold)
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(all_hold) => u8::from(!all_hold).into(),
        Err(error) => {
            eprintln!("compare: {error}");
            ExitCode::from(2)
        }
    }
}
