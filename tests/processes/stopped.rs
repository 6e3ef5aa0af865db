//! A stopped rank is slow, not dead, and may still touch what it could when it stopped.

use std::time::Duration;

use rma_async::{Buf, ErrorKind, Peer, Pod, Remote, Result, World};
use tokio::time::timeout;

use crate::support::kernel::{resume, stop};
use crate::support::processes::job;
use crate::support::{MIB, ON_TCP, assert_lost, attach_sent, other, procfs, settles_at};

const LEN: usize = 8 * MIB;
const MOMENT: Duration = Duration::from_millis(100);
const GUARD: u8 = 0x5a;

/// Buffers that would take the place of any that was freed too early.
fn guards(world: &World) -> Result<Vec<Buf<u8>>> {
    (0..4).map(|_| world.buf_from(&vec![GUARD; LEN])).collect()
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    *bytes == *vec![value; LEN]
}

#[test]
fn operations_that_time_out_on_a_stopped_peer_never_touch_later_buffers() {
    job(2, async |world| {
        let peer = other(&world);
        if world.rank() == 1 {
            let region = world.expose(world.buf_from(&vec![1u8; LEN])?)?;
            peer.send_value(1, region.token()).await?;
            peer.send_value(2, std::process::id()).await?;
            peer.recv_value::<u8>(3).await?;
            assert!(is_all(&peer.recv::<u8>(4).await?, 2));
            peer.send_slice(5, &vec![3u8; LEN]).await?;
            world.barrier().await?;
            return world.close().await;
        }
        let (remote, pid) = (attach_sent::<u8>(&peer, 1).await?, peer.recv_value(2).await?);
        stop(pid);
        drop(remote.get(0, world.buf(LEN)?));
        assert!(timeout(MOMENT, peer.send(4, world.buf_from(&vec![2u8; LEN])?)).await.is_err());
        assert!(timeout(MOMENT, peer.recv_into(5, world.buf::<u8>(LEN)?)).await.is_err());
        let mut alloc = peer.alloc::<u8>(LEN);
        assert!(timeout(MOMENT, &mut alloc).await.is_err());
        let guards = guards(&world)?;

        resume(pid);
        peer.send_value(3, 0u8).await?;
        assert_eq!(alloc.await?.len(), LEN);
        assert!(is_all(&peer.recv::<u8>(5).await?, 3));
        world.flush().await?;
        world.barrier().await?;
        assert!(guards.iter().all(|guard| is_all(guard, GUARD)));
        world.close().await
    });
}

/// Writes without pause to each region that it is given.
async fn write_until_lost(server: &Peer) -> Result<()> {
    let data = vec![1u8; LEN];
    server.send_value(1, std::process::id()).await?;
    loop {
        let remote = attach_sent(server, 2).await?;
        let error = loop {
            if let Err(error) = remote.put_slice(0, &data).await {
                break error;
            }
        };
        if error.kind() != ErrorKind::Revoked {
            return Err(error);
        }
    }
}

#[test]
fn a_client_stopped_inside_a_put_is_disconnected_and_its_late_put_changes_nothing() {
    job(2, async |world| {
        let peer = other(&world);
        if world.rank() == 1 {
            assert_lost(write_until_lost(&peer).await, 0);
            return Ok(());
        }
        let pid = peer.recv_value(1).await?;
        // Nearly always the first try stops it inside a put, where it holds up the revoke, except over TCP.
        let revoke = loop {
            let region = world.expose(world.buf::<u8>(LEN)?)?;
            peer.send_value(2, region.token()).await?;
            while region.get_value(0).await? == 0 {}
            stop(pid);
            let mut revoke = region.revoke();
            if ON_TCP || timeout(MOMENT, &mut revoke).await.is_err() {
                break revoke;
            }
            resume(pid);
        };
        peer.disconnect();
        let mut returned = revoke.await?;
        returned.fill(GUARD);
        let guards = guards(&world)?;

        resume(pid);
        settles_at(true, || procfs::has_ended(pid));
        assert!(guards.iter().chain([&returned]).all(|guard| is_all(guard, GUARD)));
        Ok(())
    });
}

/// Each reader does `read` on `len` sevens until that fails, and is stopped and cut off meanwhile.
fn cut_off_readers<T: Pod + PartialEq + From<u8>>(
    readers: usize,
    len: usize,
    read: impl AsyncFn(&Remote<T>) -> Result<()>,
) {
    job(1 + readers as u32, async |world| {
        if world.rank() > 0 {
            let owner = world.peer(0)?;
            let remote = attach_sent::<T>(&owner, 1).await?;
            owner.send_value(2, std::process::id()).await?;
            while read(&remote).await.is_ok() {}
            assert_lost(owner.closed().await, 0);
            return Ok(());
        }
        for reader in (1..=readers).map(|rank| world.peer(rank).unwrap()) {
            let region = world.expose(world.buf_from(&vec![T::from(7); len])?)?;
            reader.send_value(1, region.token()).await?;
            let pid = reader.recv_value(2).await?;
            std::thread::sleep(Duration::from_millis(5));
            stop(pid);
            reader.disconnect();
            assert!(region.revoke().await?.iter().all(|&element| element == T::from(7)));
            resume(pid);
            settles_at(true, || procfs::has_ended(pid));
        }
        Ok(())
    });
}

#[test]
fn a_reader_that_is_cut_off_half_way_gets_an_error_and_never_zeros() {
    cut_off_readers::<u8>(8, 4 * MIB, async |remote| {
        // One call on shared memory, and one piece on the fabric, so nothing else can fail it.
        let read = remote.get_vec(0, 4 * MIB).await?;
        assert!(read.ends_with(&[7; 64]), "the read has ended in zeros");
        Ok(())
    });
}

#[test]
fn an_atomic_that_is_cut_off_half_way_gets_an_error_and_never_zero() {
    cut_off_readers::<u64>(12, MIB / 8, async |remote| {
        assert_eq!(remote.load(MIB / 16).await?, 7);
        Ok(())
    });
}
