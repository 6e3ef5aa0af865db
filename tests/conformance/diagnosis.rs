//! An endpoint says what it waits for, and counts what it does.

use rma_async::OperationKind as Kind;
use rma_async::service::Server;
use rma_async::window::{Fence, Locks, Pscw, Window};

use crate::service::{Caller, Request, Tester};
use crate::support::*;

promises! {
    each_wait_is_listed_with_its_peer_size_and_reason([2], |b| b.peer_quota(MIB));
    the_waits_of_windows_name_who_holds_them_up([2]);
    every_operation_and_its_bytes_count_once([1, 2]);
    a_flood_counts_as_a_wait_for_credit([2]);
}

/// Waits until rank 0 lists one of `kind` that waits for something with `words`, and gives its peer, tag and size.
async fn listed(worlds: &[World], kind: Kind, words: &str) -> (Option<usize>, Option<u64>, usize) {
    loop {
        let mut list = worlds[0].endpoint().pending().into_iter();
        if let Some(it) = list.find(|it| it.kind() == kind && it.waits_for().contains(words)) {
            assert!(
                it.to_string().starts_with(&kind.to_string())
                    && it.to_string().ends_with(it.waits_for())
            );
            return (it.rank(), it.tag(), it.bytes());
        }
        step(worlds).await;
    }
}

async fn each_wait_is_listed_with_its_peer_size_and_reason(worlds: Vec<World>) -> Result<()> {
    let (world, (peer, back)) = (&worlds[0], ends(&worlds)?);
    assert!(world.endpoint().pending().is_empty());
    let _quota = peer.alloc::<u8>(MIB).await?;
    let mut reader = peer.pipe_reader::<u8>("in", 64)?;
    let (mut read, mut serving) = (
        Box::pin(reader.recv()),
        Box::pin(Server::new(Tester::default()).serve_peer(peer.clone())),
    );
    let waits = [
        erased(peer.recv_into(1, world.buf::<u32>(5)?)),
        erased(world.notified(2)),
        erased(peer.send(3, world.buf::<u8>(LARGE)?)),
        erased(peer.alloc::<u8>(100)),
        erased(world.barrier()),
        erased(peer.pipe_writer::<u8>("out")),
        erased(Caller::new(peer.clone()).call(&Request::Wait)),
        erased(peer.closed()),
    ];
    while !world.endpoint().pending().iter().any(|it| it.waits_for() == "the peer to write") {
        assert!(
            poll_times(&mut read, 1).await.is_none() && poll_times(&mut serving, 1).await.is_none()
        );
    }
    for (kind, words, expected) in [
        (Kind::Receive, "matching message", (Some(1), Some(1), 20)),
        (Kind::Notified, "notification", (None, Some(2), 0)),
        (Kind::Send, "peer to receive", (Some(1), Some(3), LARGE)),
        (Kind::Alloc, "heap or quota", (Some(1), None, 100)),
        (Kind::Collective, "to enter it", (Some(1), None, 0)),
        (Kind::Pipe, "reading end", (Some(1), None, 0)),
        (Kind::Call, "matching message", (Some(1), None, 0)),
        (Kind::Serve, "next call", (Some(1), None, 0)),
        (Kind::Closed, "to close", (Some(1), None, 0)),
    ] {
        assert_eq!(listed(&worlds, kind, words).await, expected, "{kind}");
    }
    assert!(world.endpoint().pending().is_sorted_by(|a, b| a.age() >= b.age()));
    drop((waits, read, serving));
    let closing = world.clone().close();
    assert_eq!(listed(&worlds, Kind::Close, "to end").await.0, Some(1));
    back.disconnect();
    assert!(closing.await.is_err());
    until(&worlds, || worlds[0].endpoint().pending().is_empty()).await;
    Ok(())
}

async fn the_waits_of_windows_name_who_holds_them_up(worlds: Vec<World>) -> Result<()> {
    let first = Window::<u8, Fence>::allocate(&worlds[0], 1);
    assert_eq!(listed(&worlds, Kind::Window, "to enter it").await.0, Some(1));
    let fences = futures::try_join!(first, Window::<u8, Fence>::allocate(&worlds[1], 1))?;
    let pscw = futures::try_join!(
        Window::<u8, Pscw>::allocate(&worlds[0], 1),
        Window::<u8, Pscw>::allocate(&worlds[1], 1)
    )?;
    let locks = futures::try_join!(
        Window::<u8, Locks>::allocate(&worlds[0], 1),
        Window::<u8, Locks>::allocate(&worlds[1], 1)
    )?;
    let _held = locks.1.lock(1).await?;
    let _waits =
        (fences.0.fence(), locks.0.lock(1), pscw.0.start([1]), pscw.0.post([1]).await?.wait());
    for (kind, words) in [
        (Kind::Epoch, "to enter it"),
        (Kind::Lock, "lock"),
        (Kind::Epoch, "to post"),
        (Kind::Epoch, "to complete"),
    ] {
        assert_eq!(listed(&worlds, kind, words).await.0, Some(1), "{kind}");
    }
    Ok(())
}

async fn every_operation_and_its_bytes_count_once(worlds: Vec<World>) -> Result<()> {
    let (world, (peer, back)) = (&worlds[0], ends(&worlds)?);
    let (_region, remote) = share_zeros::<u32>(&worlds, LARGE).await?;
    let (_reader, mut writer) =
        (back.pipe_reader::<u8>("pipe", 4096)?, peer.pipe_writer::<u8>("pipe").await?);
    let mut seen = (0, 0);
    let mut counts = |operations, bytes| {
        let stats = world.endpoint().stats();
        seen = (seen.0 + operations, seen.1 + bytes as u64);
        assert_eq!((stats.operations(), stats.bytes()), seen);
    };
    counts(0, 0);
    for len in [1, LARGE] {
        let buffer = remote.get(0, remote.put(0, world.buf(len)?).await?).await?;
        remote.put_slice(0, &remote.get_vec(0, len).await?).await?;
        drop(peer.send(1, remote.accumulate(0, buffer, Reduction::SUM).await?));
        back.recv::<u32>(1).await?;
        counts(6, 6 * 4 * len);
        let mut batch = peer.batch();
        batch.put(&remote, 0, &vec![1; len])?;
        let _ = (batch.get(&remote, 0, len)?, batch.fetch_add(&remote, 0, 1)?);
        batch.finish().await?;
        counts(3, 8 * len + 4);
    }
    let other_thread = std::thread::scope(|scope| scope.spawn(|| remote.fetch_add(0, 1)).join());
    other_thread.unwrap().await?;
    peer.alloc::<u8>(7).await?.deliver(2).await?;
    writer.send([1; 9]).await?;
    writer.reserve(11).await?.commit()?;
    counts(4, 4 + 7 + 9 + 11);
    assert_eq!(world.endpoint().stats().heap_retired(), 0);
    Ok(())
}

async fn a_flood_counts_as_a_wait_for_credit(worlds: Vec<World>) -> Result<()> {
    let (peer, waits) = (ends(&worlds)?.0, || worlds[0].endpoint().stats().credit_waits());
    for _ in 0..MIB / EAGER {
        peer.send_slice(1, &[0u8; EAGER]).await?;
    }
    assert_eq!(waits(), 0);
    drop(peer.send_slice(1, &[0u8; EAGER]));
    until(&worlds, || waits() == 1).await;
    Ok(())
}
