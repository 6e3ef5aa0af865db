//! A world that ends gives back its files, threads and mappings.

use rma_async::{ErrorKind, ProgressPlace, Result, Simulation, World};

use crate::support::processes::{Processes, alone, alone_async, job};
use crate::support::procfs::{self, Holdings};
use crate::support::{MIB, assert_fails, attach_sent, cases, one_thread_runtime, settles_at};

/// Uses every kind of resource, and leaves some operations unfinished.
async fn work(world: &World) -> Result<()> {
    let next = world.peer((world.rank() + 1) % world.size())?;
    let previous = world.peer((world.rank() + world.size() - 1) % world.size())?;
    let region = world.expose(world.buf::<u8>(MIB)?)?;
    previous.send_value(1, region.token()).await?;
    let tile = attach_sent::<u8>(&next, 1).await?.get(0, world.buf(MIB)?).await?;
    let theirs = next.alloc::<u8>(MIB).await?;
    drop(theirs.put(0, tile));
    drop(next.send(2, world.buf::<u8>(MIB)?));
    next.send_value(3, 0u8).await?;
    world.barrier().await
}

fn everything_returns(place: ProgressPlace, end: impl AsyncFn(World)) {
    alone(|| {
        let runtime = one_thread_runtime();
        let before = Holdings::now();
        for _ in 0..10 {
            runtime.block_on(async {
                let worlds = World::builder().progress_place(place).local(3).unwrap();
                futures::future::try_join_all(worlds.iter().map(work)).await.unwrap();
                assert!(Holdings::now().shared_mappings > before.shared_mappings);
                futures::future::join_all(worlds.into_iter().map(|world| end(world))).await;
            });
        }
        settles_at(before, || {
            runtime.block_on(tokio::task::yield_now());
            Holdings::now()
        });
    });
}

/// Closing reports the send that nobody received.
async fn close(world: World) {
    assert_fails(world.close().await, ErrorKind::Closed, "has closed");
}

cases! { everything_returns:
    closed_worlds_hold_nothing(ProgressPlace::Thread, close);
    closed_worlds_on_the_runtime_hold_nothing(ProgressPlace::Runtime, close);
    dropped_worlds_hold_nothing(ProgressPlace::Thread, async |world| drop(world));
    dropped_worlds_on_the_runtime_hold_nothing(ProgressPlace::Runtime, async |world| drop(world));
    aborted_worlds_hold_nothing(ProgressPlace::Thread, async |world| world.abort());
}

#[test]
fn a_launched_rank_holds_nothing_after_it_closes() {
    let outcome = Processes::ranks(3).run(|| {
        let before = Holdings::now();
        futures::executor::block_on(async {
            let world = World::init().await.unwrap();
            work(&world).await.unwrap();
            close(world).await;
        });
        // Joining uses up the socket that the launcher passed down.
        settles_at(Holdings { files: before.files - 1, ..before }, Holdings::now);
    });
    outcome.succeeds();
}

#[test]
fn an_idle_rank_with_one_peer_stays_under_16_mib_resident() {
    job(2, async |world| {
        world.barrier().await?;
        let resident = procfs::memory("VmHWM");
        assert!(resident < 16 * MIB, "{resident} bytes are resident");
        world.close().await
    });
}

#[test]
fn a_cancelled_wait_for_room_leaves_nothing_in_any_lane() {
    alone_async(async {
        let builder = World::builder().queue_limit(1).lane_limit(2);
        let worlds = builder.simulated(2, Simulation::new(1))?;
        let peer = worlds[0].peer(1)?;
        let word = peer.alloc::<u64>(1).await?;
        // The network stands still while nothing is awaited, so both queues stay full.
        for _ in 0..2 {
            drop(word.on(&worlds[0].endpoint().lane()?)?.fetch_add(0, 1));
        }
        let before = procfs::memory("VmRSS");
        (0..50_000).for_each(|_| drop(peer.ready()));
        assert!(procfs::memory("VmRSS") < before + MIB);
        peer.flush().await?;
        assert_eq!(word.load(0).await?, 2);
        Ok(())
    });
}
