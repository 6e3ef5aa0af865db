//! The culprit is blamed although its peers fail within microseconds of it.

#[macro_use]
mod common;

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{self, exit};

use common::{join, next_notice};
use rma_launch::{Leave, Member, Notice};
use rustix::process::{Signal, getpid, kill_process};

const CULPRIT: u32 = 2;
const EARLY: Leave = Leave::Early { is_orderly: false };

/// Connects every rank to the culprit. Only the culprit returns; a peer waits for its socket to
/// close, calls `react` and exits with status 1.
fn connect(react: fn(&Member)) -> (Member, Vec<UnixStream>) {
    let member = join();
    if member.rank() == CULPRIT {
        let name = format!("rma-launch-test-{}", process::id());
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap());
        let listener = listener.unwrap();
        member.put("address", name.as_bytes()).unwrap();
        member.barrier().unwrap();
        let peers = (1..member.size()).map(|_| listener.accept().unwrap().0).collect();
        member.barrier().unwrap();
        return (member, peers);
    }
    member.barrier().unwrap();
    let address = SocketAddr::from_abstract_name(member.get("address").unwrap()).unwrap();
    let mut culprit = UnixStream::connect_addr(&address).unwrap();
    member.barrier().unwrap();
    assert_eq!(culprit.read(&mut [0]).unwrap(), 0);
    react(&member);
    exit(1)
}

job_test!(a_rank_that_just_exits_is_blamed, ranks: 4, runs: 40, status: 3, || {
    let _open = connect(|member| member.leave(EARLY));
    exit(3)
});

job_test!(a_killed_rank_is_blamed, ranks: 4, runs: 40, status: 137, || {
    let _open = connect(|member| member.leave(EARLY));
    kill_process(getpid(), Signal::KILL).unwrap();
});

job_test!(a_rank_that_leaves_first_and_exits_last_is_blamed, ranks: 4, runs: 40, status: 3, || {
    let (member, peers) = connect(|_| ());
    member.leave(EARLY);
    drop(peers);
    (1..4).for_each(|_| assert!(matches!(next_notice(&member), Notice::Gone { .. })));
    exit(3)
});

job_test!(a_rank_that_leaves_first_but_succeeds_is_not_blamed, ranks: 3, runs: 1, status: 1, || {
    connect(|_| ()).0.leave(EARLY);
});
