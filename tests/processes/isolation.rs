//! Clients that die cost a server, and its other clients, nothing.

use rma_async::{Result, World};

use crate::support::kernel::{KILLED, kill};
use crate::support::processes::Processes;
use crate::support::procfs::{self, Holdings};
use crate::support::{MIB, ON_FABRIC, assert_lost, attach_sent, settles_at};

const SERVER: usize = 0;
const WORKER: usize = 1;
const RANKS: usize = 34;

const TOKEN: u64 = 1;
const START: u64 = 2;
const UNDER_WAY: u64 = 3;
const UNREAD: u64 = 4;

/// Over the fabric, what a dead client could reach is retired, so the heap takes new segments for
/// its addresses. Only their pages come back.
fn holdings(world: &World) -> (Holdings, usize) {
    let mut holdings = Holdings::now();
    if ON_FABRIC {
        holdings.files -= std::mem::take(&mut holdings.shared_mappings);
    }
    (holdings, world.endpoint().stats().heap_used())
}

async fn serve(world: &World) -> Result<()> {
    let worker = world.peer(WORKER)?;
    let (stop, shared) =
        (world.expose(world.buf::<u64>(1)?)?, world.expose(world.buf::<u8>(MIB)?)?);
    worker.send_value(TOKEN, stop.token()).await?;
    worker.recv_value::<u8>(UNDER_WAY).await?;
    let before = holdings(world);
    worker.send_value(START, 0u8).await?;

    for rank in WORKER + 1..RANKS {
        let client = world.peer(rank)?;
        client.send_value(TOKEN, shared.token()).await?;
        let unread = client.send(UNREAD, world.buf::<u8>(MIB)?);
        kill(client.recv_value(UNDER_WAY).await?);
        assert_lost(unread.await, rank);
    }
    settles_at(before, || holdings(world));
    let resident = procfs::memory("RssShmem");
    assert!(resident < 8 * MIB, "{resident} bytes of the heap are resident");
    stop.store(0, 1).await?;
    assert!(worker.recv_value::<u64>(UNDER_WAY).await? > 0);
    assert_eq!(shared.revoke().await?.len(), MIB);
    Ok(())
}

async fn work(world: &World) -> Result<()> {
    let server = world.peer(SERVER)?;
    let stop = attach_sent::<u64>(&server, TOKEN).await?;
    let theirs = server.alloc::<u64>(MIB / 8).await?;
    server.send_value(UNDER_WAY, 0u8).await?;
    server.recv_value::<u8>(START).await?;
    for rank in WORKER + 1..RANKS {
        world.peer(rank)?.send_value(START, 0u8).await?;
    }
    let (mut tile, mut rounds) = (world.buf::<u64>(MIB / 8)?, 0u64);
    while rounds == 0 || stop.load(0).await? == 0 {
        rounds += 1;
        tile.fill(rounds);
        tile = theirs.put(0, tile).await?;
        assert_eq!(theirs.get_value(tile.len() - 1).await?, rounds);
    }
    server.send_value(UNDER_WAY, rounds).await
}

async fn transfer_until_killed(world: &World) -> Result<()> {
    world.peer(WORKER)?.recv_value::<u8>(START).await?;
    let server = world.peer(SERVER)?;
    let shared = attach_sent::<u8>(&server, TOKEN).await?;
    let (theirs, tile) = (server.alloc::<u8>(MIB).await?, world.buf::<u8>(MIB)?.freeze());
    drop(server.send(UNREAD, tile.clone()));
    drop(server.send_value(UNDER_WAY, std::process::id()));
    loop {
        futures::try_join!(shared.put(0, tile.clone()), theirs.put(0, tile.clone()))?;
    }
}

#[test]
fn clients_killed_mid_transfer_disturb_no_other_and_leave_nothing_at_the_server() {
    let outcome = Processes::ranks(RANKS as u32).keep_going().join(async |world| {
        match world.rank() {
            SERVER => serve(&world).await?,
            WORKER => work(&world).await?,
            _ => transfer_until_killed(&world).await?,
        }
        assert!(world.close().await.unwrap_err().rank().is_some_and(|rank| rank > WORKER));
        Ok(())
    });
    outcome.ends(KILLED, 2);
}
