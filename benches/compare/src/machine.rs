//! What the figures were measured on. What cannot be found out is left out.

use std::collections::BTreeMap;
use std::process::Command;
use std::{env, fs, thread};

use crate::peers::Library;
use crate::{build, process};

const PACKAGES: [&str; 4] = ["openmpi", "mpich", "ucx", "libfabric"];

/// The first line of a file in /proc that has this name.
fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let (_, value) =
        text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().into())
}

fn answer(program: &str, args: &[&str]) -> Option<String> {
    process::text(Command::new(program).args(args).current_dir(build::here())).ok()
}

/// Conda keeps a file named `package-version-build.json` for each.
fn versions(library: Library) -> Option<String> {
    let files = fs::read_dir(library.prefix().join("conda-meta")).ok()?;
    let version = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let (package, version) = name.rsplit_once('-')?.0.rsplit_once('-')?;
        PACKAGES.contains(&package).then(|| format!("{package} {version}"))
    };
    let mut versions: Vec<_> = files.flatten().filter_map(version).collect();
    versions.sort();
    Some(versions.join(", "))
}

pub fn describe() -> BTreeMap<String, String> {
    let facts = [
        ("date", answer("date", &["-u", "+%FT%TZ"])),
        ("cpu", field("/proc/cpuinfo", "model name")),
        ("architecture", Some(env::consts::ARCH.into())),
        ("cores", thread::available_parallelism().ok().map(|cores| cores.to_string())),
        ("memory", field("/proc/meminfo", "MemTotal")),
        ("load", answer("cut", &["-d", " ", "-f", "1", "/proc/loadavg"])),
        ("linux", answer("uname", &["-r"])),
        ("version", Some(env!("CARGO_PKG_VERSION").into())),
        ("commit", answer("git", &["describe", "--always", "--dirty"])),
        ("rustc", answer("rustc", &["--version"])),
        ("gcc", answer("gcc", &["-dumpfullversion"])),
    ];
    let libraries = Library::ALL.map(|library| (library.name(), versions(library)));
    facts
        .into_iter()
        .chain(libraries)
        .filter_map(|(name, fact)| Some((name.into(), fact?)))
        .collect()
}
