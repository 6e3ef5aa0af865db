//! Builds our side, and knows its programs.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use crate::plan::PROBLEMS;
use crate::row::{Part, Row, Transport};
use crate::{Result, process};

/// This package's directory.
pub fn here() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn target() -> PathBuf {
    let chosen =
        env::var_os("CARGO_TARGET_DIR").and_then(|directory| path::absolute(directory).ok());
    chosen.unwrap_or_else(|| here().ancestors().nth(2).unwrap_or(here()).join("target"))
}

pub fn release(file: &str) -> PathBuf {
    target().join("release").join(file)
}

/// What the ranks of `row` run on our side.
pub fn program(row: &Row) -> PathBuf {
    match row.part {
        Part::Waiting => release("examples").join(&row.kernel),
        _ => release("rma-bench"),
    }
}

/// The arguments of `rma` that come before the program.
pub fn launcher_args(transport: Transport) -> [&'static str; 6] {
    ["run", "-n", "2", "--transport", if transport == Transport::Shm { "shm" } else { "tcp" }, "--"]
}

fn cargo(args: impl IntoIterator<Item = &'static str>) -> Result<()> {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command
        .current_dir(here())
        .args(["build", "--release", "--locked", "--target-dir"])
        .arg(target());
    process::show(command.args(args))
}

pub fn build(rows: &[Row]) -> Result<()> {
    cargo(["-p", "rma-cli", "-p", "rma-bench"])?;
    // Apart, since the examples turn on features that would make another `rma-bench`.
    if rows.iter().any(|row| row.part == Part::Waiting) {
        cargo(
            ["-p", "rma-examples"]
                .into_iter()
                .chain(PROBLEMS.into_iter().flat_map(|name| ["--example", name])),
        )?;
    }
    Ok(())
}

pub fn check(rows: &[Row]) -> Result<()> {
    match rows.iter().map(program).chain([release("rma")]).find(|file| !file.exists()) {
        Some(file) => Err(format!("{} is not built", file.display()).into()),
        None => Ok(()),
    }
}
