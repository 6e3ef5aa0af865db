//! Runs the programs that prepare a comparison.

use std::io::{self, ErrorKind};
use std::process::{Command, Output, Stdio};

use crate::Result;

/// Runs it to its end. The error says that it is missing or cannot start.
pub fn output(command: &mut Command) -> Result<Output> {
    let name = command.get_program().display().to_string();
    command.stdin(Stdio::null()).output().map_err(|error| match error.kind() {
        ErrorKind::NotFound => format!("{name} is missing: install it and try again").into(),
        _ => format!("cannot run {name}: {error}").into(),
    })
}

/// What it prints. If it fails, the error has what it said.
pub fn text(command: &mut Command) -> Result<String> {
    let output = output(command)?;
    if !output.status.success() {
        let (name, said) =
            (command.get_program().display(), String::from_utf8_lossy(&output.stderr));
        return Err(format!("{name} failed ({}) {}", output.status, said.trim()).trim_end().into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// Lets it talk on standard error, since standard output is for the rows.
pub fn show(command: &mut Command) -> Result<()> {
    text(command.stdout(io::stderr()).stderr(Stdio::inherit())).map(drop)
}
