//! Files that are not plain, and terminals.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::pty::{self, OpenptFlags};

use super::harness::{LONG, Over, Store, noise};
use super::process::{Process, assert_fails, succeeded};

#[test]
fn a_pipe_or_a_file_with_a_false_length_is_stored_whole() {
    let (store, bytes) = (Store::start(Over::Shm, &[]), noise(1, LONG + 3));
    succeeded(store.begin_put("piped", &bytes).finish());
    assert!(store.get("piped").unwrap() == bytes);
    succeeded(store.run(&["put", "version", "/proc/version"]));
    assert_eq!(store.get("version").unwrap(), fs::read("/proc/version").unwrap());
}

#[test]
fn a_pipe_or_a_descriptor_is_written_and_not_replaced() {
    let store = Store::start(Over::Shm, &[]);
    store.put("key", b"value").unwrap();
    assert_eq!(succeeded(store.run(&["get", "key", "/dev/stdout"])), b"value");

    let mut log = File::create(store.path("log")).unwrap();
    log.write_all(b"before ").unwrap();
    let mut get = store.command(&["get", "key", "/dev/stdout"]);
    succeeded(get.stdout(log.try_clone().unwrap()).output().unwrap());
    log.write_all(b" after").unwrap();
    assert_eq!(fs::read(store.path("log")).unwrap(), b"before value after");

    mkfifoat(CWD, store.path("fifo"), Mode::RWXU).unwrap();
    // For writing too, so that opening it waits for nobody.
    let mut fifo = File::options().read(true).write(true).open(store.path("fifo")).unwrap();
    succeeded(store.run(&["get", "key", "fifo"]));
    assert!(fs::metadata(store.path("fifo")).unwrap().file_type().is_fifo());
    let mut value = [0; 5];
    fifo.read_exact(&mut value).unwrap();
    assert_eq!(&value, b"value");
}

#[test]
fn a_get_whose_output_is_closed_says_so() {
    let store = Store::start(Over::Shm, &[]);
    store.put("key", &noise(1, LONG)).unwrap();
    let mut get = store.begin_get("key");
    get.pipes().stdout = None;
    assert_fails(get.finish(), 1, "cannot write /dev/stdout: Broken pipe");
}

#[test]
fn a_file_that_is_replaced_keeps_its_permissions_and_the_link_to_it() {
    let store = Store::start(Over::Shm, &[]);
    store.put("key", b"new").unwrap();
    fs::write(store.path("file"), "old and longer").unwrap();
    fs::set_permissions(store.path("file"), Permissions::from_mode(0o600)).unwrap();
    symlink("file", store.path("link")).unwrap();
    succeeded(store.run(&["get", "key", "link"]));
    assert_eq!(fs::read(store.path("file")).unwrap(), b"new");
    assert_eq!(fs::metadata(store.path("file")).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(store.path("link").is_symlink());
    assert_eq!(store.files(), ["file", "link"]);
}

#[test]
fn progress_is_drawn_on_a_terminal_and_nowhere_else() {
    let store = Store::start(Over::Shm, &[]);
    fs::write(store.path("file"), noise(1, 5 << 20)).unwrap();
    for verb in ["put", "get"] {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = pty::openpt(flags).unwrap();
        pty::unlockpt(&screen).unwrap();
        let mut command = store.command(&[verb, "key", "file"]);
        succeeded(Process::start(command.env("TERM", "xterm")).finish());

        let client = command.stderr(pty::ioctl_tiocgptpeer(&screen, flags).unwrap()).spawn();
        drop(command);
        let mut drawn = Vec::new();
        // A terminal ends with an error once its other side has closed.
        _ = File::from(screen).read_to_end(&mut drawn);
        assert_eq!(succeeded(client.unwrap().wait_with_output().unwrap()), b"");
        let drawn = String::from_utf8_lossy(&drawn);
        assert!(drawn.contains("█ 5.00 MiB/5.00 MiB"), "{verb}: {drawn}");
    }
}
