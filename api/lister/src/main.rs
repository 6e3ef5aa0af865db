//! Prints the public API of `rma-async`, an item a line, from a directory of rustdoc's JSON.

mod lines;
mod rustdoc;

use std::collections::HashSet;
use std::env;
use std::path::Path;
use std::process::ExitCode;

use rustdoc::Crate;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [directory] = &arguments[..] else {
        eprintln!("usage: rma-api-lister DIRECTORY, as scripts/public-api runs it");
        return ExitCode::from(2);
    };
    match list(Path::new(directory)) {
        Ok(lines) => {
            println!("{}", lines.join("\n"));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("rma-api-lister: {error}");
            ExitCode::FAILURE
        }
    }
}

fn list(directory: &Path) -> Result<Vec<String>> {
    let mut public = Crate::read(directory, "rma_async")?;
    // rustdoc's JSON only names what comes from another crate, so that is listed from its own.
    let exports = public.take_internal_exports();
    let mut crates = vec![public];
    for (name, exports) in &exports {
        let mut internal = Crate::read(directory, name)?;
        internal.keep_only(exports)?;
        crates.push(internal);
    }

    let mut lines = Vec::new();
    for mut krate in crates {
        krate.drop_what_is_no_promise();
        krate.shorten_paths();
        lines.extend(lines::render(&krate.write(directory)?)?);
    }
    // An impl comes up under its type and under its trait.
    let mut seen = HashSet::new();
    lines.retain(|line| seen.insert(line.clone()));
    Ok(lines)
}
