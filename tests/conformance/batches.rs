//! Batches that fail, are dropped or have to wait, and the aggregator.

use crate::support::*;

/// So many small operations fill several packets.
const MANY: usize = 3000;

promises! {
    a_failure_spoils_no_more_than_its_call_or_its_batch([3]);
    a_batch_that_finds_the_queue_full_goes_on_after_ready([2], |b| b.queue_limit(2));
    a_box_lasts_while_a_batch_aims_at_it([1, 2]);
    an_aggregator_keeps_below_its_limit_and_loses_nothing([3]);
}

async fn a_failure_spoils_no_more_than_its_call_or_its_batch(worlds: Vec<World>) -> Result<()> {
    calls_that_fail_add_nothing(&worlds).await?;
    stray_replies_are_errors(&worlds).await?;
    a_revoked_region_fails_only_its_batch(&worlds).await?;
    close(worlds).await
}

async fn calls_that_fail_add_nothing(worlds: &[World]) -> Result<()> {
    use ErrorKind::*;
    let (region, remote) = share_zeros::<u64>(worlds, 100).await?;
    let (_frozen, read_only) = share(worlds, last(worlds).buf_from(&[5u64; 100])?.freeze()).await?;
    let elsewhere = worlds[0].peer(1)?.alloc::<u64>(100).await?;
    let (mut batch, sum) = (ends(worlds)?.0.batch(), Reduction::SUM);
    let first = batch.fetch_add(&remote, 0, 1)?;
    // The region's own handle is to the right rank, but of another world.
    for (target, offset, kind) in [
        (&remote, 100, OutOfBounds),
        (&remote, usize::MAX, OutOfBounds),
        (&remote.slice(1..2)?, 1, OutOfBounds),
        (&elsewhere, 1, InvalidInput),
        (&region, 1, InvalidInput),
        (&read_only, 1, ReadOnly),
    ] {
        fails(batch.put(target, offset, &[9]), kind);
        fails(batch.put(target, offset, &[9; 64]), kind);
        fails(batch.accumulate(target, offset, &[9], sum), kind);
        fails(batch.get_accumulate(target, offset, &[9], sum), kind);
        fails(batch.swap(target, offset, 9), kind);
        fails(batch.compare_exchange(target, offset, 0, 9), kind);
        if kind != ReadOnly {
            fails(batch.get(target, offset, 1), kind);
            fails(batch.load(target, offset), kind);
        }
    }
    fails(batch.get(&remote, 1, usize::MAX), OutOfBounds);
    let (loaded, got) = (batch.load(&read_only, 0)?, batch.get_value(&read_only, 99)?);
    let replies = batch.finish().await?;
    assert_eq!([replies.value(first)?, replies.value(loaded)?, replies.value(got)?], [0, 5, 5]);
    assert_eq!(elsewhere.get_vec(0, 100).await?, [0; 100]);
    assert_eq!(*region.revoke().await?, [&[1][..], &[0; 99]].concat());
    Ok(())
}

async fn stray_replies_are_errors(worlds: &[World]) -> Result<()> {
    let (_region, remote) = share(worlds, last(worlds).buf_from(&[1u8, 2, 3, 4])?).await?;
    let peer = ends(worlds)?.0;
    let (mut ours, mut other) = (peer.batch().finish().await?.into_batch(), peer.batch());
    let (three, nothing) = (ours.get(&remote, 1, 3)?, ours.get(&remote, 4, 0)?);
    let (one, stray) = (ours.get_value(&remote, 0)?, other.get_value(&remote, 0)?);
    let (replies, mut found) = (ours.finish().await?, [0; 3]);
    fails(replies.value(stray), ErrorKind::InvalidInput);
    fails(replies.read(three, &mut [0; 2]), ErrorKind::Mismatch);
    replies.read(nothing, &mut [])?;
    replies.read(three, &mut found)?;
    assert_eq!((found, replies.value(one)?), ([2, 3, 4], 1));
    let mut ours = replies.into_batch();
    let _ = ours.get(&remote, 0, 4)?;
    let replies = ours.finish().await?;
    fails(replies.value(one), ErrorKind::InvalidInput);
    fails(replies.read(three, &mut found), ErrorKind::InvalidInput);
    assert_eq!(other.finish().await?.value(stray)?, 1);
    Ok(())
}

async fn a_revoked_region_fails_only_its_batch(worlds: &[World]) -> Result<()> {
    let (peer, sum) = (ends(worlds)?.0, Reduction::SUM);
    let (region, counter) = share_zeros::<u64>(worlds, 2).await?;
    let (_other, scratch) = share_zeros::<u64>(worlds, 1).await?;
    let (revoked, stale) = share_zeros::<u64>(worlds, 1).await?;
    let memory = revoked.revoke().await?;
    // The revoked region comes first, after more changes of region than an answer has bits, and last.
    for (round, before) in [0, 50, MANY].into_iter().enumerate() {
        let (mut bad, mut good, mut dropped) = (peer.batch(), peer.batch(), peer.batch());
        for _ in 0..before {
            bad.accumulate(&scratch, 0, &[1], sum)?;
            let _ = bad.load(&counter, 0)?;
        }
        bad.put(&stale, 0, &[9])?;
        for _ in 0..MANY {
            good.accumulate(&counter, 0, &[1], sum)?;
            dropped.accumulate(&counter, 1, &[1], sum)?;
        }
        let (bad, good) = (bad.finish(), good.finish());
        drop(dropped);
        blames(bad.await, ErrorKind::Revoked, peer.rank());
        good.await?;
        peer.flush().await?;
        assert_eq!(region.get_vec(0, 2).await?, [((round + 1) * MANY) as u64; 2]);
    }
    for way in 0..4 {
        let mut batch = peer.batch();
        let _ = batch.fetch_add(&stale, 0, 1)?;
        if way % 2 == 0 {
            drop(batch)
        } else {
            drop(batch.finish())
        }
        worlds[0].peer(1)?.flush().await?;
        let flush = if way < 2 { peer.flush() } else { worlds[0].flush() };
        blames(flush.await, ErrorKind::Revoked, peer.rank());
        worlds[0].flush().await?;
    }
    assert_eq!(*memory, [0]);
    Ok(())
}

async fn a_batch_that_finds_the_queue_full_goes_on_after_ready(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (peer, back)) = (share_zeros::<u64>(&worlds, 2).await?, ends(&worlds)?);
    let mut sends =
        vec![peer.send_slice(1, &[0u8; ANNOUNCED]), peer.send_slice(1, &[0u8; ANNOUNCED])];
    // Operations on mapped memory need no place in the queue.
    let is_mapped = remote.fetch_add(1, 1).await.is_ok();
    let (mut batch, mut tickets, mut refusals) = (peer.batch(), Vec::new(), 0);
    while tickets.len() < MANY {
        match batch.fetch_add(&remote, 0, 1) {
            Ok(ticket) => tickets.push(ticket),
            refusal => {
                blames(refusal, ErrorKind::QueueFull, 1);
                assert!(refusals > 0 || tickets.is_empty(), "it began behind a full queue");
                refusals += 1;
                for send in std::mem::take(&mut sends) {
                    back.recv::<u8>(1).await?;
                    send.await?;
                }
                peer.ready().await?;
                tickets.push(batch.fetch_add(&remote, 0, 1)?);
            }
        }
    }
    assert_eq!(refusals == 0, is_mapped);
    let replies = batch.finish().await?;
    let mut drawn = tickets.into_iter().map(|t| replies.value(t)).collect::<Result<Vec<_>>>()?;
    drawn.sort_unstable();
    assert!(drawn.into_iter().eq(0..MANY as u64));
    assert_eq!(region.load(0).await?, MANY as u64);
    for send in sends {
        back.recv::<u8>(1).await?;
        send.await?;
    }
    close(worlds).await
}

async fn a_box_lasts_while_a_batch_aims_at_it(worlds: Vec<World>) -> Result<()> {
    let (host, sender) = ends(&worlds)?;
    for len in [1, MANY] {
        let (dropped, delivered) = (host.alloc::<u32>(len).await?, host.alloc::<u32>(len).await?);
        dropped.put_value(0, 77).await?;
        let mut batch = host.batch();
        for at in 1..len {
            batch.put(&delivered, at, &[at as u32 + 1])?;
        }
        let last_words = batch.swap(&dropped, 0, 99)?;
        batch.put(&delivered, 0, &[1])?;
        drop(dropped);
        let fresh = host.alloc::<u32>(len).await?;
        let (delivery, receive) = (delivered.deliver(1), sender.recv::<u32>(1));
        assert_eq!(batch.finish().await?.value(last_words)?, 77);
        assert!(receive.await?.iter().copied().eq(1..=len as u32));
        delivery.await?;
        assert_eq!(fresh.get_vec(0, len).await?, vec![0; len]);
    }
    // Boxes that only a batch kept are freed with it, and so their leases go back.
    let large = host.alloc::<u8>(4 * MIB).await?;
    let mut batch = host.batch();
    batch.put(&large, 0, &[1])?;
    drop(large);
    assert!(used(last(&worlds)) >= 4 * MIB);
    let _replies = batch.finish().await?;
    until(&worlds, || used(last(&worlds)) < 4 * MIB).await;
    close(worlds).await
}

async fn an_aggregator_keeps_below_its_limit_and_loses_nothing(worlds: Vec<World>) -> Result<()> {
    const BINS: usize = 1500;
    let (world, sum) = (&worlds[0], Reduction::SUM);
    fails(world.aggregator(0), ErrorKind::InvalidInput);
    let (mut regions, mut remotes) = (Vec::new(), Vec::new());
    for owner in &worlds {
        let region = owner.expose(owner.buf::<u64>(BINS + 1)?)?;
        remotes.push(world.peer(owner.rank())?.attach(region.token()).await?);
        regions.push(region);
    }
    let mut models = vec![vec![0; BINS + 1]; worlds.len()];
    for (limit, count, is_dropped) in
        [(1, 60, false), (7, 300, true), (400, MANY, false), (100_000, MANY, true)]
    {
        let mut updates = world.aggregator(limit)?;
        fails(updates.put(&remotes[1], BINS + 1, &[1]).await, ErrorKind::OutOfBounds);
        fails(updates.put(&regions[1], 0, &[1]).await, ErrorKind::InvalidInput);
        assert_eq!(updates.held(), 0);
        for n in 0..count {
            // Some are longer than a packet.
            let (rank, bins) =
                (n * n / 7 % 3, if n % 499 == 50 { 0..BINS } else { n % 97..n % 97 + 1 });
            updates
                .accumulate(&remotes[rank], bins.start, &vec![n as u64; bins.len()], sum)
                .await?;
            models[rank][bins].iter_mut().for_each(|bin| *bin += n as u64);
            assert!(updates.held() < limit, "it holds {} of {limit}", updates.held());
        }
        for (remote, model) in remotes.iter().zip(&mut models) {
            updates.put(remote, BINS, &[limit as u64]).await?;
            model[BINS] = limit as u64;
        }
        if is_dropped {
            drop(updates);
            world.flush().await?;
        } else {
            updates.flush().await?;
            assert_eq!(updates.held(), 0);
        }
        for (region, model) in regions.iter().zip(&models) {
            assert!(region.get_vec(0, BINS + 1).await? == *model, "with a limit of {limit}");
        }
    }
    // The failure of one update is reported once, by a later one or by the flush.
    regions.remove(1).revoke().await?;
    for later in [0, 40] {
        let (mut updates, mut outcomes) = (world.aggregator(1)?, Vec::new());
        for rank in [1].into_iter().chain(vec![2; later]) {
            outcomes.push(updates.accumulate(&remotes[rank], 0, &[1], sum).await);
        }
        outcomes.push(updates.flush().await);
        outcomes.retain(Result::is_err);
        assert_eq!(outcomes.len(), 1);
        blames(outcomes.remove(0), ErrorKind::Revoked, 1);
    }
    assert_eq!(regions[1].load(0).await?, models[2][0] + 40);
    close(worlds).await
}

#[test]
fn an_operation_that_is_too_long_for_a_batch_is_refused() {
    crate::harness::watch("one rank".into(), async || {
        let worlds = World::local(1)?;
        let (_region, remote) = share_zeros::<u8>(&worlds, 64 * MIB + 1).await?;
        let mut batch = worlds[0].peer(0)?.batch();
        fails(batch.get(&remote, 0, remote.len()), ErrorKind::InvalidInput);
        fails(batch.put(&remote, 0, &vec![1; remote.len()]), ErrorKind::InvalidInput);
        let first = batch.get_value(&remote, 0)?;
        assert_eq!(batch.finish().await?.value(first)?, 0);
        Ok(())
    });
}
