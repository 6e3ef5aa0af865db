//! Tidies the command line as people type, paste and save it, before it is parsed.

use std::ffi::OsString;

use clap::Command;
use clap::error::{Error, ErrorKind};
use rma_os::typed;

/// What documents and chat programs turn a hyphen into, and the hyphen itself.
const DASHES: [char; 6] = ['-', '\u{2010}', '\u{2011}', '\u{2013}', '\u{2014}', '\u{2212}'];

/// Tidies the words that are for `cli` itself. The program and its arguments stay as they are.
pub fn tidy(
    cli: &Command,
    mut words: impl Iterator<Item = OsString>,
) -> Result<Vec<OsString>, Error> {
    let mut tidied: Vec<_> = words.next().into_iter().collect();
    let (mut takes_program, mut wants_value) = (false, false);
    for word in words.by_ref() {
        let text = word.to_string_lossy();
        let text = typed::trim(&text);
        if std::mem::take(&mut wants_value) {
            tidied.push(visible(text).into());
        } else if text.starts_with(DASHES) && text != "-" {
            let (option, lacks_value) = option(cli, text);
            if !takes_program && option.starts_with("--ranks") {
                let remedy = "the number of ranks goes after `run`, as in `rma run -n 2 PROGRAM`\n";
                return Err(Error::raw(ErrorKind::MissingSubcommand, remedy));
            }
            wants_value = lacks_value;
            tidied.push(visible(&option).into());
            if option == "--" {
                break;
            }
        } else if takes_program {
            tidied.push(word);
            break;
        } else {
            takes_program = text == "run";
            tidied.push(visible(text).into());
        }
    }
    tidied.extend(words);
    Ok(tidied)
}

/// Gives the option in its long form if it is one of ours, and whether the next word is its value.
fn option(cli: &Command, text: &str) -> (String, bool) {
    let bare = text.trim_start_matches(DASHES);
    let end = bare.find(|c: char| c == '=' || c.is_whitespace() || c.is_ascii_digit());
    let (name, rest) = bare.split_at(end.unwrap_or(bare.len()));
    // `mpirun` and `mpiexec` take `-np`.
    let name = if matches!(name, "n" | "np") { "ranks" } else { name };
    let mut known = cli.get_subcommands().flat_map(Command::get_arguments);
    match known.find(|option| option.get_long() == Some(name)) {
        Some(option) if rest.is_empty() => {
            (format!("--{name}"), option.get_action().takes_values())
        }
        Some(_) => (format!("--{name}={}", typed::trim(rest.trim_start_matches('='))), false),
        None if bare.is_empty() => ("--".into(), false),
        None if text.starts_with('-') => (text.into(), false),
        None => (format!("--{bare}"), false),
    }
}

/// No option or value has an unseen character, so this word is about to be quoted in an error.
fn visible(text: &str) -> String {
    let show = |c: char| if typed::is_unseen(c) { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(show).collect()
}
