//! For an ordinary user, `ulimit -n` also bounds the files that all their processes have on the way
//! through sockets. That limit passes, so it is waited out.

use std::fs::File;
use std::time::Duration;

use futures::executor::block_on;
use rma_async::{Endpoint, ErrorKind, ProgressPlace, Result, World};
use rma_launch::{Exit, Job, Member};
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

use crate::contact::greet_everyone;
use crate::memory_limits::use_peer;
use crate::support::kernel::{Limit, become_user, send_files};
use crate::support::processes::{Processes, alone, alone_on_tokio, as_rank, is_watchdog};
use crate::support::{MIB, PATIENCE, assert_fails, cases, other, pair, procfs};

const LIMIT: usize = 128;
/// Long enough for what is not held up to have happened, as a rule.
const A_WHILE: Duration = Duration::from_millis(200);

/// Keeps other tests from using the allowance of this one's user until the result is dropped. Root
/// has no need to, since it gives each test a user of its own.
fn take_turn() -> Option<File> {
    let file = (!geteuid().is_root()).then(|| File::open("/proc/self/exe").unwrap());
    file.inspect(|file| file.lock().unwrap())
}

/// Gives up root for a user that goes with the process `pid`.
fn become_user_of(pid: u32) {
    become_user((1 << 30) + pid);
}

fn become_limited_user() -> (Option<File>, Limit) {
    let turn = take_turn();
    become_user_of(std::process::id());
    (turn, Limit::set(Resource::Nofile, LIMIT))
}

/// Checks that what is started waits while the user's allowance is used up, and then succeeds.
async fn waits_for_room<T>(start: impl AsyncFnOnce() -> Result<T>) -> Result<T> {
    let (unread, mut future) = (send_files(LIMIT + 1), Box::pin(start()));
    assert!(tokio::time::timeout(A_WHILE, &mut future).await.is_err(), "it has not waited");
    drop(unread);
    future.await
}

#[test]
fn first_contact_and_new_heap_segments_wait_for_room() {
    alone_on_tokio(async {
        let (_limit, worlds) = (become_limited_user(), pair(World::builder()));
        waits_for_room(async || use_peer(&worlds[0], 1).await).await?;
        let theirs = waits_for_room(async || other(&worlds[0]).alloc::<u8>(32 * MIB).await).await?;
        theirs.put_value(0, 1).await?;
        let large = worlds[0].buf_from(&vec![7u8; 32 * MIB])?;
        let received = waits_for_room(async || {
            drop(other(&worlds[0]).send(1, large));
            other(&worlds[1]).recv::<u8>(1).await
        });
        assert_eq!(received.await?[32 * MIB - 1], 7);
        Ok(())
    });
}

#[test]
fn a_connection_waits_for_room() {
    alone_on_tokio(async {
        let (_limit, listener) = (become_limited_user(), Endpoint::new()?.listen("127.0.0.1:0")?);
        let server = waits_for_room(async || Endpoint::new()?.connect(listener.address()).await);
        server.await?.send_value(1, 7u8).await?;
        assert_eq!(listener.accept().await?.recv_value::<u8>(1).await?, 7);
        Ok(())
    });
}

#[test]
fn a_pipe_whose_ring_cannot_be_passed_still_carries_its_messages() {
    alone_on_tokio(async {
        let (_limit, worlds) = (become_limited_user(), pair(World::builder()));
        use_peer(&worlds[0], 1).await?;
        let _unread = send_files(LIMIT + 1);
        let mut reader = other(&worlds[0]).pipe_reader::<u8>("pipe", 4096)?;
        let mut writer = other(&worlds[1]).pipe_writer::<u8>("pipe").await?;
        writer.send([7]).await?;
        writer.flush().await?;
        assert_eq!(*reader.recv().await?.unwrap(), [7]);
        Ok(())
    });
}

fn the_limit_is_named(has_met: bool) {
    alone(|| {
        let _limit = become_limited_user();
        let worlds = pair(World::builder().peer_timeout(Duration::from_secs(2)));
        if has_met {
            block_on(other(&worlds[0]).send_value(1, 0u8)).unwrap();
        }
        let _unread = send_files(LIMIT + 1);
        assert_fails(block_on(use_peer(&worlds[0], 1)), ErrorKind::PeerLost, "ulimit -n");
    });
}

cases! { the_limit_is_named:
    a_caller_that_never_finds_room_names_the_limit(false);
    a_rank_that_never_finds_room_for_a_segment_tells_its_peer_the_limit(true);
}

#[test]
fn ranks_that_do_not_answer_use_up_nobodys_allowance() {
    alone(|| {
        let (_turn, room) = (take_turn(), [(); 3].map(|()| File::open("/dev/null")));
        become_user_of(std::process::id());
        let worlds = World::builder().progress_place(ProgressPlace::Manual).local(24).unwrap();
        let (callers, silent) = worlds.split_at(12);
        let call = |from: &World, to: &World| from.peer(to.rank()).unwrap().send_value(1, 0u8);
        let _waiting: Vec<_> =
            callers.iter().flat_map(|from| silent.iter().map(move |to| call(from, to))).collect();
        // Had each of those calls sent its three files, this would be exceeded by far.
        let _limit = Limit::set(Resource::Nofile, 300);
        drop(room);
        drop(send_files(1));
    });
}

#[test]
fn a_launcher_waits_for_room() {
    let outcome = Processes::one().run(|| {
        if Member::is_launched() {
            return as_rank(async |world| world.close().await);
        }
        let _turn = take_turn();
        become_user_of(std::process::id());
        let unread = send_files(LIMIT + 1);
        // The launcher must not raise the limit, and this user may be unable to follow the program's path.
        let limit = Some(LIMIT as u64);
        setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        let job = Job::new("/proc/self/exe", 1).args(std::env::args_os().skip(1));
        let launcher = std::thread::spawn(move || job.run().unwrap());
        std::thread::sleep(5 * A_WHILE);
        assert!(!launcher.is_finished());
        drop(unread);
        assert_eq!(launcher.join().unwrap(), Exit::Status(0));
    });
    outcome.ends(0, 2);
}

#[test]
fn an_ordinary_users_128_ranks_all_make_first_contact_at_once() {
    let _turn = is_watchdog().then(take_turn);
    let outcome = Processes::ranks(128).patience(3 * PATIENCE).run(|| {
        become_user_of(procfs::parent_of(std::process::id()).unwrap());
        let _limit = Limit::set(Resource::Nofile, 1024);
        as_rank(async |world| {
            world.barrier().await?;
            greet_everyone(world).await
        });
    });
    outcome.succeeds();
}
