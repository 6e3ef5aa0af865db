//! Past each of the library's own limits comes a refusal that names it, and what is within it goes on.

use rma_async::window::{Locks, Window};
use rma_async::{Error, ErrorKind, World};

use crate::support::assert_fails;
use crate::support::processes::alone_on_tokio;

#[test]
fn ranks_within_one_process() {
    alone_on_tokio(async {
        assert_fails(World::local(4097), ErrorKind::InvalidInput, "4096");
        Ok(())
    });
}

#[test]
fn regions() {
    alone_on_tokio(async {
        let world = World::local(1)?.remove(0);
        let data = world.buf::<u8>(1)?.freeze();
        let expose = || world.expose(data.clone()).map_err(Error::from);
        let mut regions = (0..1 << 20).map(|_| expose()).collect::<Result<Vec<_>, _>>()?;
        assert_fails(expose(), ErrorKind::Limit, "1048576");
        regions.pop().unwrap().revoke().await?;
        // Revoking each would only take time.
        std::mem::forget(regions);
        expose().map(drop)
    });
}

#[test]
fn windows_with_locks_and_awaited_locks() {
    alone_on_tokio(async {
        let (world, mut windows) = (World::local(1)?.remove(0), Vec::new());
        for _ in 0..16_384 {
            windows.push(Window::<u8, Locks>::allocate(&world, 1).await?);
        }
        assert_fails(Window::<u8, Locks>::allocate(&world, 1).await, ErrorKind::Limit, "16384");
        let held = windows[0].lock(0).await?;
        let waiting: Vec<_> = (0..65_536).map(|_| windows[0].lock_shared(0)).collect();
        assert_fails(windows[0].lock_shared(0).await, ErrorKind::Limit, "65536");
        drop(held);
        for lock in waiting {
            lock.await?.unlock().await?;
        }
        Ok(())
    });
}

#[test]
fn pipes_from_one_peer() {
    alone_on_tokio(async {
        let peer = World::local(1)?[0].peer(0)?;
        let open = || peer.pipe_reader::<u8>("pipe", 1);
        let mut readers = (0..4096).map(|_| open()).collect::<Result<Vec<_>, _>>()?;
        assert_fails(open(), ErrorKind::Limit, "4096");
        peer.pipe_writer::<u8>("pipe").await?.send([7]).await?;
        assert_eq!(*readers[0].recv().await?.unwrap(), [7]);
        Ok(())
    });
}
