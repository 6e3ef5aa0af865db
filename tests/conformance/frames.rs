//! What is particular to a transport that can only send frames.

use futures::try_join;
use rma_async::window::{Locks, Window};
use rma_async::{ErrorKind, Simulation, World};

use crate::harness::{seeds, watch};
use crate::support::{close, fails};

fn on_frames(
    count: u64,
    check: impl AsyncFn(Vec<World>) -> rma_async::Result<()> + Copy + Send + 'static,
) {
    for seed in seeds(count) {
        watch(format!("seed {seed}"), async move || {
            check(World::builder().simulated(2, Simulation::new(seed).frames_only(true))?).await
        });
    }
}

#[test]
fn a_revoke_waits_for_no_peer_and_gives_back_the_same_memory() {
    on_frames(8, async |worlds| {
        let buffer = worlds[1].buf::<u8>(1 << 20)?;
        let address = buffer.as_ptr();
        let region = worlds[1].expose(buffer)?;
        let remote = worlds[0].peer(1)?.attach(region.token()).await?;
        let put = remote.put(0, worlds[0].buf(1 << 20)?);
        let mut revoke = region.revoke();
        assert!(worlds[1].endpoint().pending().is_empty());
        assert_eq!((&mut revoke).await?.as_ptr(), address);
        fails(put.await, ErrorKind::Revoked);
        close(worlds).await
    });
}

#[test]
fn an_unlock_does_not_take_along_the_read_of_a_message() {
    on_frames(64, async |worlds| {
        let allocate = |world| Window::<u64, Locks>::allocate(world, 1);
        let (ours, theirs) = try_join!(allocate(&worlds[0]), allocate(&worlds[1]))?;
        let (peer, back) = (worlds[0].peer(1)?, worlds[1].peer(0)?);
        let lock = ours.lock(1).await?;
        let send = back.send(1, worlds[1].buf::<u8>(1 << 20)?);
        back.send_value(2, 0u8).await?;
        peer.recv_value::<u8>(2).await?;
        let (put, receive) =
            (lock.put_value(0, 7), peer.recv_into(1, worlds[0].buf::<u8>(1 << 20)?));
        lock.unlock().await?;
        put.await?;
        receive.await?;
        send.await?;
        assert_eq!(theirs.lock_local().await?[0], 7);
        close(worlds).await
    });
}
