//! Each mistake is an error that names its cause, and never the secret.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use super::harness::{ADDRESS, Over, Store, program};
use super::process::{Process, assert_fails, eventually, succeeded};
use super::protocol::LONGEST_KEY;

on_each_transport!(a_wrong_address_is_refused_with_the_cause);

#[track_caller]
fn assert_refused(store: &Store, command: &mut Command, status: i32, cause: &str) {
    let output = command.output().unwrap();
    assert_eq!(output.stdout, b"");
    let errors = assert_fails(output, status, cause);
    let secret = store.address.rsplit('/').next().unwrap();
    assert!(!errors.contains(&secret[..16]), "{errors}");
}

fn a_wrong_address_is_refused_with_the_cause(over: Over) {
    let mut store = Store::start(over, &[]);
    let address = store.address.clone();
    let (short, last) = address.split_at(address.len() - 1);
    let wrong = format!("{short}{}", if last == "0" { 1 } else { 0 });
    for (text, cause) in [
        (&*wrong, "secret"),
        (short, "32 hexadecimal digits"),
        (&address["rma://".len()..], "rma://HOST:PORT"),
        (&format!("{short}\u{200b}{last}"), r"\u{200b}"),
        ("", ADDRESS),
    ] {
        assert_refused(&store, store.command(&["list"]).env(ADDRESS, text), 1, cause);
    }
    assert_refused(&store, &mut over.command(&["list"]), 1, "set BLOB_STORE_ADDRESS");
    let other = if over == Over::Shm { Over::Fabric } else { Over::Shm };
    assert_refused(&store, other.command(&["list"]).env(ADDRESS, &address), 1, "RMA_TRANSPORT");

    store.server.signal(Signal::KILL);
    store.server.finish();
    assert_refused(&store, &mut store.command(&["list"]), 1, "nothing listens");
}

#[test]
fn an_address_is_read_as_a_file_from_windows_has_it() {
    let store = Store::start(Over::Shm, &[]);
    let saved = format!("\u{feff}\"{}\"\r\n", store.address);
    assert_eq!(succeeded(store.command(&["list"]).env(ADDRESS, saved).output().unwrap()), b"");
}

#[test]
fn a_server_with_no_place_keeps_the_address_in_the_variable() {
    let mut store = Store::start(Over::Shm, &[]);
    store.server.signal(Signal::TERM);
    succeeded(store.server.finish());
    let _server = Process::start(&mut store.command(&["serve"]));
    eventually("it serves at the old address", || store.run(&["list"]).status.success());
}

#[test]
fn a_bad_key_or_file_is_refused_and_changes_nothing() {
    let store = Store::start(Over::Shm, &[]);
    store.put("key", b"value").unwrap();
    fs::write(store.path("file"), "old").unwrap();
    fs::create_dir(store.path("directory")).unwrap();
    let mangled = format!("{}0", store.address);
    let long = "k".repeat(LONGEST_KEY + 1);
    for (args, cause) in [
        (&["get", "other", "file"][..], r#"no key "other""#),
        (&["get", "other", "new"], r#"no key "other""#),
        (&["delete", "other"], r#"no key "other""#),
        (&["put", &long, "file"], "1025 bytes, and the limit is 1024"),
        (&["put", "key", "missing"], "cannot read missing: No such file"),
        (&["put", "key", "directory"], "cannot read directory: Is a directory"),
        // It opens, and then cannot be read even by root.
        (&["put", "key", "/proc/self/mem"], "cannot read /proc/self/mem"),
        (&["get", "key", "directory"], "cannot write directory: Is a directory"),
        (&["get", "key", "missing/new"], "cannot write missing/new: No such file"),
        (&["get", "key", "new/"], "cannot write new/"),
        (&["get", &mangled, "file"], "no key"),
        (&["put", "key", &mangled], "cannot read"),
    ] {
        assert_refused(&store, &mut store.command(args), 1, cause);
    }
    assert_eq!(store.files(), ["directory", "file"]);
    assert_eq!(fs::read(store.path("file")).unwrap(), b"old");
    assert_eq!(store.list(), "key\t5\n");
}

#[test]
fn a_get_that_cannot_write_it_all_leaves_the_old_file() {
    let store = Store::start(Over::Fabric, &[]);
    store.put("key", &vec![1; 40 << 20]).unwrap();
    fs::write(store.path("file"), "old").unwrap();
    let mut command = Over::Fabric.watched("bash");
    // The limit holds for the segments of the heap too, so it has to leave room for those.
    command.args(["-c", r#"trap '' XFSZ && ulimit -f 32768 && exec "$0" "$@""#]).arg(program());
    command.env(ADDRESS, &store.address).args(["get", "key"]).arg(store.path("file"));
    assert_fails(command.output().unwrap(), 1, "file: File too large");
    assert_eq!(store.files(), ["file"]);
    assert_eq!(fs::read(store.path("file")).unwrap(), b"old");
}

#[test]
fn a_bad_command_line_is_refused_with_the_cause() {
    let store = Store::start(Over::Shm, &[]);
    let address = &*store.address;
    let taken = address.split('/').nth(2).unwrap();
    for (args, status, cause) in [
        (&[][..], 2, "Usage"),
        (&["list", address], 2, ADDRESS),
        (&["delete", address], 2, ADDRESS),
        (&["put", address, "key", "file"], 2, ADDRESS),
        (&["serve", "--listen", address], 2, ADDRESS),
        (&["serve", &format!("--listen={address}")], 2, ADDRESS),
        (&["list", &format!("{address}0")], 2, "unexpected argument"),
        (&["put", "key"], 2, "<FILE>"),
        (&["serve"], 1, "--listen"),
        (&["serve", "--listen", "127.0.0.1"], 1, "HOST:PORT"),
        (&["serve", "--listen", taken], 1, "in use"),
        (&["serve", "--listen", "127.0.0.1:0", "--grace", "long"], 2, "seconds"),
    ] {
        assert_refused(&store, &mut Over::Shm.command(args), status, cause);
    }
    for size in ["", "lots", "-1", "1.5", "64ib", "20000000T"] {
        let args = ["serve", "--listen", "127.0.0.1:0", "--capacity", size];
        assert_refused(&store, &mut Over::Shm.command(&args), 2, "a size such as");
    }
}
