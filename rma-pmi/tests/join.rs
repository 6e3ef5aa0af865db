//! Joining from the real environment. A process can join once, so each test runs itself again.

#[path = "support/watchdog.rs"]
mod watchdog;

use std::io::{Read, Write, stdin};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Command, Stdio};
use std::{env, thread};

use rma_pmi::{Client, Detected, PmiError};
use rustix::io::{FdFlags, fcntl_getfd};

const PMI1: &str = "PMI_FD=0 PMI_RANK=1 PMI_SIZE=2";

/// Runs `body` in a new process that has only `variables`. Returns only in the parent.
fn in_child(variables: &str, input: impl Into<Stdio>, body: impl FnOnce()) {
    let _watchdog = watchdog::watchdog();
    if env::var_os("IN_CHILD").is_some() {
        body();
        std::process::exit(42);
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env_clear()
        .env("IN_CHILD", "1")
        .envs(variables.split(' ').filter_map(|word| word.split_once('=')))
        .stdin(input)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(42), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_process_on_its_own_may_ask_again() {
    in_child("", Stdio::null(), || {
        assert_eq!(Client::detect(), Detected::None);
        assert!(Client::from_env().unwrap().is_none() && Client::from_env().unwrap().is_none());
    });
}

#[test]
fn a_rank_joins_once_hides_its_socket_and_finalizes() {
    let (near, mut far) = UnixStream::pair().unwrap();
    let replies = "cmd=response_to_init\ncmd=maxes keylen_max=64 vallen_max=64\n\
        cmd=my_kvsname kvsname=k\ncmd=finalize_ack\n";
    far.write_all(replies.as_bytes()).unwrap();
    in_child(PMI1, OwnedFd::from(near), || {
        assert_eq!(Client::detect(), Detected::Pmi1);
        let client = Client::from_env().unwrap().unwrap();
        assert_eq!((client.rank(), client.size()), (1, 2));
        assert_eq!(fcntl_getfd(stdin()), Ok(FdFlags::CLOEXEC));
        drop(client);
        assert!(Client::from_env().unwrap_err().to_string().contains("already joined"));
    });
    let mut requests = String::new();
    far.read_to_string(&mut requests).unwrap();
    assert!(requests.ends_with("\ncmd=finalize\n"), "{requests}");
}

#[test]
fn the_child_of_a_rank_that_has_joined_through_mpi_is_refused_without_a_word_to_the_launcher() {
    let (near, mut far) = UnixStream::pair().unwrap();
    in_child(PMI1, OwnedFd::from(near), || {
        if env::var_os("IN_GRANDCHILD").is_some() {
            return assert_eq!(Client::from_env().unwrap_err(), PmiError::Taken);
        }
        Client::reserve();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(env::args_os().skip(1)).env("IN_GRANDCHILD", "1");
        assert_eq!(child.status().unwrap().code(), Some(42));
    });
    assert_eq!(far.read(&mut [0]).unwrap(), 0);
}

fn is_left_alone() {
    assert_eq!(Client::from_env().unwrap_err(), PmiError::NotInherited { fd: 0 });
    assert_eq!(fcntl_getfd(stdin()), Ok(FdFlags::empty()));
}

#[test]
fn a_file_at_that_number_is_left_alone() {
    in_child(PMI1, Stdio::null(), is_left_alone);
}

#[test]
fn a_datagram_socket_at_that_number_is_left_alone() {
    in_child(PMI1, OwnedFd::from(UnixDatagram::pair().unwrap().0), is_left_alone);
}

#[test]
fn the_programs_own_socket_at_that_number_is_left_alone() {
    in_child(&format!("{PMI1} PMI_FD=40"), Stdio::null(), || {
        let (socket, _far) = UnixStream::pair().unwrap();
        let own = rustix::io::fcntl_dupfd_cloexec(socket, 40).unwrap();
        assert_eq!(Client::from_env().unwrap_err(), PmiError::NotInherited { fd: own.as_raw_fd() });
    });
}

#[test]
fn a_closed_descriptor_is_an_error() {
    in_child(&format!("{PMI1} PMI_FD=900"), Stdio::null(), || {
        assert_eq!(Client::from_env().unwrap_err(), PmiError::NotInherited { fd: 900 });
    });
}

#[test]
fn a_missing_library_says_what_to_install() {
    let variables =
        "PMIX_NAMESPACE=n PMIX_RANK=0 PMIX_SERVER_URI4=x RMA_LIBPMIX=/missing/libpmix.so";
    in_child(variables, Stdio::null(), || {
        assert_eq!(Client::detect(), Detected::Pmix);
        let text = Client::from_env().unwrap_err().to_string();
        assert!(
            text.contains("/missing/libpmix.so") && text.contains("install libpmix2"),
            "{text}"
        );
    });
}
