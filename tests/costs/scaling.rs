//! Eight times the work takes about eight times the allocations and memory. Time that grew with the
//! square of it would run into the watchdog.

use std::time::Duration;

use futures::executor::block_on;
use rma_async::{Operation, Peer, Result, World};

use crate::allocator::{allocations, bytes_held};
use crate::support::processes::alone;
use crate::support::{MIB, cases, other};

/// `start` gives all that is under way, and `end` ends it.
fn grows_with_the_work<T>(
    small: u64,
    start: impl AsyncFn(&Peer, &Peer, u64) -> Result<T>,
    end: impl AsyncFn(&Peer, T) -> Result<()>,
) {
    let measure = async |count| -> Result<_> {
        let builder = World::builder().peer_quota(MIB).spin(Duration::ZERO);
        let worlds = builder.simulated(2, rma_async::Simulation::new(0))?;
        let (before, [peer, back]) =
            ((allocations(), bytes_held()), [0, 1].map(|rank| other(&worlds[rank])));
        let started = start(&peer, &back, count).await?;
        let held = bytes_held() - before.1;
        end(&back, started).await?;
        Ok((allocations() - before.0, held))
    };
    alone(|| {
        let [few, many] = [small, 8 * small].map(|count| block_on(measure(count)).unwrap());
        assert!(many.0 <= 12 * few.0 && many.1 <= 12 * few.1, "{few:?} and {many:?}");
    });
}

async fn await_all<T>(_: &Peer, operations: Vec<Operation<T>>) -> Result<()> {
    for operation in operations {
        operation.await?;
    }
    Ok(())
}

async fn post(peer: &Peer, _: &Peer, count: u64) -> Result<Vec<Operation<u64>>> {
    Ok((0..count).map(|tag| peer.recv_value(tag)).collect())
}

async fn send_backwards(back: &Peer, receives: Vec<Operation<u64>>) -> Result<()> {
    (0..receives.len() as u64).rev().for_each(|tag| drop(back.send_value(tag, tag)));
    await_all(back, receives).await
}

async fn flood(peer: &Peer, _: &Peer, count: u64) -> Result<u64> {
    (0..1 << 16).for_each(|_| drop(peer.send_value(u64::MAX, 0u8)));
    (0..count).for_each(|tag| drop(peer.send_value(tag, tag)));
    Ok(count)
}

async fn receive_backwards(back: &Peer, count: u64) -> Result<()> {
    let receives: Vec<_> = (0..count).rev().map(|tag| (tag, back.recv_value::<u64>(tag))).collect();
    for (tag, receive) in receives {
        assert_eq!(receive.await?, tag);
    }
    Ok(())
}

async fn put(peer: &Peer, _: &Peer, count: u64) -> Result<Vec<Operation<()>>> {
    let theirs = peer.alloc::<u64>(1).await?;
    Ok((0..count).map(|value| theirs.put_value(0, value)).collect())
}

async fn wait(peer: &Peer, _: &Peer, count: u64) -> Result<Vec<impl Sized + use<>>> {
    std::mem::forget(peer.alloc::<u8>(MIB).await?);
    let waits = (0..count).map(|_| (peer.alloc::<u8>(1), peer.pipe_writer::<u8>("pipe"))).collect();
    // This is refused only when all the others have been found to need room.
    assert!(peer.try_alloc::<u8>(1).await.is_err());
    Ok(waits)
}

async fn cancel_backwards<T>(_: &Peer, waits: Vec<T>) -> Result<()> {
    waits.into_iter().rev().for_each(drop);
    Ok(())
}

async fn expose(peer: &Peer, back: &Peer, count: u64) -> Result<Vec<impl Sized + use<>>> {
    let mut regions = Vec::new();
    for _ in 0..count {
        let region = peer.endpoint().expose(peer.endpoint().buf::<u8>(64)?)?;
        regions.push((back.attach(region.token()).await?, region));
    }
    Ok(regions)
}

cases! { grows_with_the_work:
    posted_receives(1 << 14, post, send_backwards);
    receives_that_overtake_a_flood(1 << 14, flood, receive_backwards);
    puts_in_flight(1 << 14, put, await_all);
    cancelled_waits(1 << 15, wait, cancel_backwards);
    regions(1 << 10, expose, cancel_backwards);
}
