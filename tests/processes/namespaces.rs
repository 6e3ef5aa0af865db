//! Processes in PID namespaces of their own, as the containers of a pod are, share memory.
//!
//! An ordinary user needs user namespaces for these tests.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rma_async::{Endpoint, Result};

use crate::memory_limits::use_peer;
use crate::support::kernel::{KILLED, kill};
use crate::support::processes::{Processes, again, alone_on_tokio, as_rank, number_from_env};
use crate::support::{MIB, PATIENCE, assert_lost, other, procfs, settles_at};

const IS_INSIDE: &str = "TEST_IN_PID_NAMESPACE";
const SERVER: &str = "TEST_SERVER";

/// Starts this test once more, as process 1 of a new namespace.
fn again_inside(options: &[&str]) -> Command {
    let (test, mut unshare) = (again(), Command::new("unshare"));
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-current-user");
    }
    unshare.args(["--pid", "--fork"]).args(options).arg(test.get_program()).args(test.get_args());
    unshare.env(IS_INSIDE, "1");
    unshare
}

fn enter_namespace(options: &[&str]) {
    if std::env::var_os(IS_INSIDE).is_none() {
        panic!("cannot run unshare: {}", again_inside(options).exec());
    }
    assert_eq!(std::process::id(), 1);
}

#[test]
fn ranks_in_separate_pid_namespaces_share_memory_and_see_a_death() {
    let outcome = Processes::ranks(2).keep_going().run(|| {
        enter_namespace(&[]);
        as_rank(async |world| {
            let peer = other(&world);
            use_peer(&world, peer.rank()).await?;
            assert_eq!(peer.transport_name().unwrap(), "shm");
            world.barrier().await?;
            if world.rank() == 1 {
                // Process 1 cannot kill itself.
                std::process::exit(3);
            }
            assert_lost(peer.closed().await, 1);
            Ok(())
        });
    });
    outcome.ends(3, 1);
}

#[test]
fn a_client_in_another_pid_namespace_shares_memory_and_its_death_is_seen() {
    async fn client(address: &str) -> Result<()> {
        let server = Endpoint::new()?.connect(&address.parse()?).await?;
        server.alloc::<u8>(MIB).await?.deliver(1).await?;
        server.closed().await
    }
    alone_on_tokio(async {
        if let Ok(address) = std::env::var(SERVER) {
            return client(&address).await;
        }
        let listener = Endpoint::new()?.listen("127.0.0.1:0")?;
        let mut command = again_inside(&["--kill-child"]);
        let mut child = command.env(SERVER, listener.address().to_string()).spawn().unwrap();
        let client = listener.accept().await.unwrap();
        assert_eq!(client.recv::<u8>(1).await.unwrap().len(), MIB);
        assert_eq!(client.transport_name().unwrap(), "shm");
        kill(child.id());
        assert_lost(client.closed().await, client.rank());
        child.wait().unwrap();
        Ok(())
    });
}

#[test]
fn killing_the_launcher_ends_a_rank_that_is_process_1_in_a_session_of_its_own() {
    let outcome = Processes::ranks(2).run(|| {
        if number_from_env("RMA_RANK") == 1 {
            enter_namespace(&["setsid"]);
        }
        as_rank(async |world| {
            world.barrier().await?;
            if world.rank() == 0 {
                kill(procfs::parent_of(std::process::id()).unwrap());
            }
            std::thread::sleep(2 * PATIENCE);
            Ok(())
        });
    });
    outcome.ends(KILLED, 0);
    settles_at(Vec::new(), || outcome.survivors());
}
