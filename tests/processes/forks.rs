//! Nothing that a child of `fork` does reaches its parent or the parent's peers.

use std::fmt::Debug;
use std::io::{Read, Write};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::executor::block_on;
use rma_async::window::{Fence, Locks, Window};
use rma_async::{
    Endpoint, Error, ErrorKind, LanePolicy, ProgressMode, ProgressPlace, Reduction, Result, World,
};

use crate::support::kernel::{KILLED, by_fork, close_all_files, die, fork, kill};
use crate::support::processes::{Processes, alone, alone_async, alone_on_tokio, number_from_env};
use crate::support::{
    MIB, PATIENCE, assert_fails, assert_lost, attach_sent, cases, other, pair, procfs, settles_at,
};

const ANY_PORT: &str = "127.0.0.1:0";

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, impl Into<Error>>) {
    assert_fails(result.map_err(Into::into), ErrorKind::Closed, "forked");
}

/// Runs `body` in a child. It has a thread of its own, since the one that forks is inside an executor.
fn in_child(body: impl Future<Output = Result<()>> + Send) {
    let mut body = Some(body);
    let run = || {
        let body = body.take().unwrap();
        std::thread::scope(|scope| _ = scope.spawn(|| block_on(body).unwrap()));
    };
    fork(run).succeeds();
}

async fn exchange(worlds: &[World; 2]) -> Result<()> {
    let send = other(&worlds[0]).send(9, worlds[0].buf_from(&vec![5u8; MIB])?);
    assert!(other(&worlds[1]).recv::<u8>(9).await?.iter().all(|&byte| byte == 5));
    Ok(send.await.map(drop)?)
}

#[test]
fn a_child_reads_its_buffers_and_its_writes_and_drops_stay_with_it() {
    alone_async(async {
        let world = World::local(1)?.remove(0);
        // Freeing this much gives its pages back.
        let mut buffers = vec![world.buf::<u8>(64)?, world.buf::<u8>(160 * MIB)?];
        buffers.iter_mut().for_each(|buffer| buffer.fill(7));
        let is_all = |bytes: &[u8], byte| bytes.chunks(4096).all(|page| page[0] == byte);
        let mut world = Some(world);
        for outlives_world in [false, true] {
            world.take_if(|_| outlives_world);
            fork(|| {
                assert!(buffers.iter().all(|buffer| is_all(buffer, 7)));
                buffers[0].fill(9);
                buffers[1][..MIB].fill(9);
                fork(|| buffers[0].fill(3)).succeeds();
                assert!(is_all(&buffers[0], 9), "nor does a grandchild reach the child");
                buffers.clear();
            })
            .succeeds();
            assert!(buffers.iter().all(|buffer| is_all(buffer, 7)));
        }
        Ok(())
    });
}

#[test]
fn a_child_does_not_see_what_its_parent_writes_or_frees_later() {
    alone_async(async {
        let world = World::local(1)?.remove(0);
        let mut buffers =
            vec![world.buf::<u8>(MIB)?, world.buf::<u8>(MIB)?, world.buf::<u8>(160 * MIB)?];
        buffers[1..].iter_mut().for_each(|buffer| buffer.fill(7));
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let child = fork(|| {
            reader.read_exact(&mut [0]).unwrap();
            for (buffer, byte) in buffers.iter().zip([0, 7, 7]) {
                assert!(buffer.chunks(4096).all(|page| page[0] == byte));
            }
        });
        buffers.truncate(2);
        buffers.iter_mut().for_each(|buffer| buffer.fill(8));
        writer.write_all(b"x").unwrap();
        child.succeeds();
        Ok(())
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Deed {
    Exits,
    Drops,
    Uses,
}

/// Rank 0 forks while it holds one of everything, and both ranks then go on with all of it.
fn a_job_is_unharmed(deed: Deed) {
    let outcome = Processes::ranks(2).env("RMA_STALL_WARN", "1h").join(async |world| {
        let peer = other(&world);
        let region = world.expose(world.buf_from(&[7u64; 8])?)?;
        peer.send_value(1, region.token()).await?;
        let (remote, boxed) = (attach_sent::<u64>(&peer, 1).await?, peer.alloc::<u64>(8).await?);
        let mut reader = peer.pipe_reader::<u8>("pipe", 1 << 16)?;
        let mut writer = peer.pipe_writer::<u8>("pipe").await?;
        writer.send([1; 10_000]).await?;
        writer.send([2]).await?;
        writer.flush().await?;
        let message = reader.recv().await?.unwrap();
        let fenced = Window::<u64, Fence>::allocate(&world, 1).await?;
        let window = Window::<u64, Locks>::allocate(&world, 1).await?;
        for _ in 0..3 {
            // Taking a lock again needs no engine.
            window.lock_shared(world.rank()).await?.unlock().await?;
        }
        world.barrier().await?;
        let lock = window.lock(peer.rank()).await?;
        let (listener, client) = (world.endpoint().listen(ANY_PORT)?, Endpoint::new()?);
        let (server, accepted) =
            (client.connect(listener.address()).await?, listener.accept().await?);
        let receive = peer.recv_value::<u8>(2);
        world.barrier().await?;

        let mut all = Some((
            (world, peer, region, remote, boxed, receive),
            (reader, writer, message, fenced, window, lock),
            (listener, client, server, accepted),
        ));
        if all.as_ref().unwrap().0.0.rank() == 0 {
            in_child(async {
                if deed == Deed::Exits {
                    return Ok(());
                }
                let (
                    (world, peer, region, remote, boxed, receive),
                    (mut reader, mut writer, message, fenced, window, lock),
                    (listener, client, server, _accepted),
                ) = all.take().unwrap();
                if deed == Deed::Uses {
                    // These come first, while nothing has entered the engine.
                    assert_refused(window.lock_shared(0).await);
                    assert_refused(writer.send([3]).await);
                    assert_refused(remote.put_value(0, 9).await);
                    assert_refused(remote.get_value(0).await);
                    assert_refused(remote.fetch_add(1, 1).await);
                    assert_refused(remote.accumulate_slice(0, &[1; 8], Reduction::SUM).await);
                    assert_refused(region.put_value(0, 9).await);
                    assert_refused(boxed.put_value(0, 9).await);
                    assert!(lock.put_value(0, 9).await.is_err());
                    assert_refused(reader.recv().await);
                    assert_refused(receive.await);
                    assert_refused(peer.send_value(2, 9u8).await);
                    assert_refused(world.buf::<u8>(1));
                    assert_refused(world.barrier().await);
                    assert_refused(world.endpoint().lane());
                    assert_refused(listener.accept().await);
                    assert_refused(client.connect(listener.address()).await);
                    assert_refused(server.send_value(2, 9u8).await);
                    assert!(fenced.free().await.is_err());
                    assert!(world.endpoint().pending().is_empty());
                    assert_refused(world.close().await);
                    assert_eq!(*message, [1; 10_000]);
                }
                Ok(())
            });
        }

        let (
            (world, peer, region, remote, boxed, receive),
            (mut reader, mut writer, message, fenced, window, lock),
            (listener, client, server, accepted),
        ) = all.unwrap();
        world.barrier().await?;
        assert!(window.try_lock(world.rank()).await?.is_none(), "the peer still has this lock");
        assert_eq!((remote.get_vec(0, 8).await?, boxed.get_value(0).await?), (vec![7; 8], 0));
        assert_eq!(lock.get_value(0).await?, 0);
        writer.send([4]).await?;
        writer.flush().await?;
        assert_eq!(*message, [1; 10_000]);
        assert_eq!([reader.recv().await?.unwrap()[0], reader.recv().await?.unwrap()[0]], [2, 4]);
        peer.send_value(2, 5u8).await?;
        server.send_value(2, 6u8).await?;
        assert_eq!((receive.await?, accepted.recv_value::<u8>(2).await?), (5, 6));
        client.connect(listener.address()).await?.close().await?;
        server.close().await?;
        world.barrier().await?;
        assert_eq!(*region.revoke().await?, [7; 8]);
        lock.unlock().await?;
        writer.close().await?;
        window.free().await?;
        fenced.free().await?;
        world.close().await
    });
    outcome.succeeds();
}

cases! { a_job_is_unharmed:
    a_child_that_exits_leaves_the_job_unharmed(Deed::Exits);
    a_child_that_drops_everything_leaves_the_job_unharmed(Deed::Drops);
    a_child_that_uses_what_it_inherited_gets_errors_and_leaves_the_job_unharmed(Deed::Uses);
}

/// The child finds a receive unfinished, and puts through a lane beyond the first if there is one.
fn the_world_is_unharmed(make: fn() -> Result<Vec<World>>) {
    alone_on_tokio(async {
        let worlds: [World; 2] = make()?.try_into().unwrap();
        let region = worlds[1].expose(worlds[1].buf::<u64>(2)?)?;
        let (peer, endpoint) = (other(&worlds[0]), worlds[0].endpoint());
        let lanes = [endpoint.lane()?, endpoint.lane()?];
        let remote = peer.attach(region.token()).await?.on(&lanes[1])?;
        remote.put_value(0, 7).await?;
        let mut receive = peer.recv_value::<u8>(1);
        in_child(async {
            assert_refused(remote.put_value(0, 9).await);
            assert_refused((&mut receive).await);
            drop(remote.put_value(1, 9));
            assert_refused(worlds[0].flush().await);
            assert!(!endpoint.progress());
            Ok(())
        });
        drop(other(&worlds[1]).send_value(1, 5u8));
        assert_eq!((receive.await?, remote.get_value(0).await?), (5, 7));
        Ok(())
    });
}

cases! { the_world_is_unharmed:
    a_child_is_refused_in_every_lane(|| World::builder().lane_policy(LanePolicy::Dedicated).local(2));
    a_child_is_refused_where_progress_is_on_the_runtime(|| {
        World::builder().progress_place(ProgressPlace::Runtime).local(2)
    });
    a_child_is_refused_in_a_simulated_world(|| World::simulated(2, 0));
}

#[test]
fn a_child_makes_worlds_and_endpoints_of_its_own() {
    alone_async(async {
        let worlds = pair(World::builder());
        exchange(&worlds).await?;
        let listener = worlds[0].endpoint().listen(ANY_PORT)?;
        in_child(async {
            exchange(&pair(World::builder())).await?;
            let parent = Endpoint::new()?.connect(listener.address()).await?;
            parent.send_value(1, 7u8).await
        });
        assert_eq!(listener.accept().await?.recv_value::<u8>(1).await?, 7);
        exchange(&worlds).await
    });
}

#[test]
fn a_child_that_has_reused_our_descriptors_numbers_keeps_its_files() {
    alone(|| {
        let mut worlds = Some(pair(World::builder()));
        block_on(exchange(worlds.as_ref().unwrap())).unwrap();
        fork(|| {
            close_all_files();
            let pipes: Vec<_> = (0..100).map(|_| std::io::pipe().unwrap()).collect();
            worlds = None;
            for (mut reader, mut writer) in pipes {
                let mut bytes = [0; 16];
                writer.write_all(b"x").unwrap();
                assert_eq!(reader.read(&mut bytes).unwrap(), 1);
            }
        })
        .succeeds();
    });
}

/// Runs `forks` while other threads keep the locks of the engine and the heap busy, and checks their data.
fn while_busy(forks: impl Fn(&[World; 2])) {
    alone(|| {
        let (worlds, is_done) =
            (pair(World::builder().progress_mode(ProgressMode::Poll)), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    block_on(exchange(&worlds)).unwrap();
                }
            });
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    drop(worlds[0].buf::<u8>(4096).unwrap());
                    // It locks the batches of other threads.
                    block_on(worlds[0].flush()).unwrap();
                }
            });
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                (0..30).for_each(|_| forks(&worlds))
            }));
            is_done.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}

#[test]
fn a_child_waits_for_no_lock_or_copy_that_another_thread_had() {
    while_busy(|worlds| {
        let theirs = block_on(other(&worlds[0]).alloc::<u8>(8 * MIB)).unwrap();
        let mut put = Some(theirs.put(0, worlds[0].buf(8 * MIB).unwrap()));
        let mut buffer = Some(worlds[0].buf::<u8>(64).unwrap());
        let mut batch = Some(other(&worlds[0]).batch());
        batch.as_mut().unwrap().put(&theirs, 0, &[1]).unwrap();
        fork(|| {
            (buffer, batch) = (None, None);
            // It may have ended before the fork.
            block_on(put.take().unwrap())
                .err()
                .into_iter()
                .for_each(|error| assert_refused(Err::<(), _>(error)));
            for world in worlds {
                assert_refused(block_on(world.barrier()));
                assert_eq!(world.endpoint().stats().heap_used(), 0);
            }
        })
        .succeeds();
        block_on(put.unwrap()).unwrap();
    });
}

#[test]
fn a_command_that_forks_runs_while_other_threads_communicate() {
    while_busy(|_| {
        assert_eq!(by_fork(Command::new("echo").arg("ran")).output().unwrap().stdout, b"ran\n");
    });
}

/// Forks a child that only waits to be killed, and gives its process id.
fn sleeping_child() -> u32 {
    fork(|| std::thread::sleep(PATIENCE)).detach()
}

#[test]
fn a_living_child_hides_its_parents_death_from_no_peer_or_client() {
    let outcome = Processes::ranks(2).keep_going().join(async |world| {
        let peer = other(&world);
        if world.rank() == 1 {
            let listener = Endpoint::new()?.listen(ANY_PORT)?;
            peer.send_slice(1, listener.address().to_string().as_bytes()).await?;
            let client = listener.accept().await?;
            client.recv_value::<u8>(1).await?;
            peer.send_value(2, sleeping_child()).await?;
            peer.recv_value::<u8>(3).await?;
            die();
        }
        let address = String::from_utf8_lossy(&peer.recv::<u8>(1).await?).parse()?;
        let client = Endpoint::builder().peer_timeout(Duration::from_secs(3600)).endpoint()?;
        let server = client.connect(&address).await?;
        server.send_value(1, 0u8).await?;
        let child = peer.recv_value(2).await?;
        drop(peer.send_value(3, 0u8));
        assert_lost(peer.closed().await, 1);
        assert_lost(server.closed().await, server.rank());
        // The rest of the dead process's sockets may still be closing.
        while !client.connect(&address).await.unwrap_err().to_string().contains("nothing listens") {
        }
        assert!(!procfs::has_ended(child));
        kill(child);
        Ok(())
    });
    outcome.ends(KILLED, 1);
}

/// The launcher's own child is a wrapper that lives on, and the ranks have never met.
#[test]
fn a_living_child_does_not_hide_its_parents_death_from_the_launcher() {
    let outcome = Processes::ranks(2).keep_going().run(|| {
        if number_from_env("RMA_RANK") == 0 {
            let world = block_on(World::init()).unwrap();
            return assert_lost(block_on(world.recv::<u8>(1)), 1);
        }
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let _rank = fork(|| {
            let _world = block_on(World::init()).unwrap();
            writer.write_all(&sleeping_child().to_ne_bytes()).unwrap();
            die();
        });
        let mut child = [0; 4];
        reader.read_exact(&mut child).unwrap();
        let (child, launcher) = (u32::from_ne_bytes(child), procfs::parent_of(std::process::id()));
        let is_first = |&pid: &u32| procfs::parent_of(pid) == launcher;
        settles_at(None, || procfs::processes_with("RMA_RANK=0").into_iter().find(is_first));
        assert!(!procfs::has_ended(child));
        kill(child);
    });
    outcome.succeeds();
}

#[test]
fn a_living_child_does_not_keep_the_port_of_a_dropped_listener() {
    alone_async(async {
        let listener = Endpoint::new()?.listen(ANY_PORT)?;
        let (address, (mut reader, mut writer)) =
            (listener.address().to_string(), std::io::pipe().unwrap());
        let _child = fork(|| {
            writer.write_all(b"x").unwrap();
            std::thread::sleep(PATIENCE);
        });
        reader.read_exact(&mut [0]).unwrap();
        drop(listener);
        Endpoint::new()?.listen(&address).map(drop)
    });
}
