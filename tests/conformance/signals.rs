//! Puts with signals, waits on words, and bare notifications.

use futures::future::try_join_all;
use rma_async::window::{NoEpochs, Window};
use rma_async::{Condition, ProgressPlace, Signal};

use crate::support::*;

promises! {
    whoever_sees_a_signal_sees_its_data([1, 2, 3, 5, 8]);
    one_word_counts_the_signals_of_all_ranks([1, 2, 3, 5, 8]);
    each_condition_waits_until_any_kind_of_update_meets_it([1, 2]);
    a_signal_follows_its_data_into_another_kind_of_memory([1, 2]);
    a_signal_whose_data_is_refused_is_not_applied([2]);
    unanswered_signals_hold_up_nothing([2], |b| b.queue_limit(64));
    a_full_queue_asks_for_the_answers_to_signals([2], |b| b.queue_limit(9));
    a_signal_keeps_its_order_on_a_chosen_lane([2]);
    a_wait_fails_when_nothing_can_meet_it([3]);
    bad_signals_and_waits_name_their_cause([2]);
    a_notification_goes_by_itself([1, 2, 3, 5, 8]);
    a_loop_of_ready_operations_keeps_the_network_moving([2], |b| b.progress_place(ProgressPlace::Manual));
}

async fn whoever_sees_a_signal_sees_its_data(worlds: Vec<World>) -> Result<()> {
    let size = worlds.len();
    let ranks = worlds.iter().map(async |world| {
        let (rank, next, before) =
            (world.rank(), (world.rank() + 1) % size, (world.rank() + size - 1) % size);
        let data = Window::<u8, NoEpochs>::allocate(world, 2 * LARGE).await?;
        let flags = Window::<u32, NoEpochs>::allocate(world, 1).await?;
        let (room, flag, ours) =
            (data.target(next).await?, flags.target(next).await?, flags.target(rank).await?);
        for (count, len) in (1..).zip([0, 8, 1024, 1025, 20_000, 65_536, LARGE]) {
            let sent = pattern(len, rank + len);
            // The signal after it is much shorter, and must not arrive first.
            room.put_signal(0, &sent, Signal::store(&flag, 0, 2 * count))?;
            let every_other = Layout::strided(1, &[(len.min(100), 2)])?;
            let strided = room.select(&every_other);
            strided.put_signal(LARGE, &sent[..len.min(100)], Signal::add(&flag, 0, 1))?;
            world.peer(before)?.wait_until(&ours, 0, Condition::Equal(2 * count + 1)).await?;
            let (mut found, mut spread) = (vec![0; len], [0; 200]);
            data.part().read(0, &mut found)?;
            data.part().read(LARGE, &mut spread)?;
            assert_pattern(&found, len, before + len);
            assert!(spread.iter().step_by(2).zip(&found).all(|(spread, found)| spread == found));
            world.barrier().await?;
        }
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn one_word_counts_the_signals_of_all_ranks(worlds: Vec<World>) -> Result<()> {
    let (region, _) = share_zeros::<u64>(&worlds, 1 + worlds.len()).await?;
    let mut all =
        last(&worlds).wait_until(&region, 0, Condition::AtLeast(100 * worlds.len() as u64));
    for (rank, remote) in everyone(&worlds, &region).await?.iter().skip(1).enumerate() {
        assert_pending(&mut all).await;
        (1..=100)
            .try_for_each(|turn| remote.put_signal(1 + rank, &[turn], Signal::add(remote, 0, 1)))?;
    }
    assert_eq!(all.await?, 100 * worlds.len() as u64);
    assert_eq!(region.get_vec(1, worlds.len()).await?, vec![100; worlds.len()]);
    close(worlds).await
}

async fn each_condition_waits_until_any_kind_of_update_meets_it(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (owner, origin)) =
        (share_zeros::<f64>(&worlds, LARGE).await?, ends(&worlds)?);
    use Condition::*;
    // What does not meet it, and what does.
    let cases = [
        (Equal(2.0), 3.0, 2.0),
        (NotEqual(2.0), 2.0, 1.0),
        (AtLeast(2.0), 1.0, 2.0),
        (Above(2.0), 2.0, 3.0),
        (AtMost(-1.0), 0.0, -1.0),
        (Below(-1.0), -1.0, -2.0),
    ];
    for (way, (condition, unmet, met)) in cases.into_iter().enumerate() {
        remote.store(5, unmet).await?;
        drop(origin.wait_until(&region, 5, condition));
        let mut wait = origin.wait_until(&region, 5, condition);
        assert_pending(&mut wait).await;
        match way {
            0 => Signal::store(&remote, 5, met).send()?,
            1 => drop(remote.swap(5, met)),
            2 => drop(remote.accumulate_slice(0, &[met; 100], Reduction::REPLACE)),
            3 => drop(remote.accumulate(
                0,
                worlds[0].buf_from(&vec![met; LARGE])?,
                Reduction::REPLACE,
            )),
            4 => drop(remote.put_value(5, met)),
            _ => drop(owner.batch().swap(&remote, 5, met)?),
        }
        assert_eq!(wait.await?, met);
        remote.flush().await?;
    }
    close(worlds).await
}

async fn a_signal_follows_its_data_into_another_kind_of_memory(worlds: Vec<World>) -> Result<()> {
    let ((heap, on_heap), (owner, origin)) =
        (share_zeros::<u64>(&worlds, 50_000).await?, ends(&worlds)?);
    let pool = last(&worlds).endpoint().pool(vec![0u64; 50_000], 50_000)?;
    let ((pages, in_pool), boxed) =
        (share(&worlds, pool.try_alloc(1)?).await?, owner.alloc::<u64>(50_000).await?);
    for (count, len) in [(1, 3), (2, 49_999)] {
        in_pool.put_signal(1, &vec![count; len], Signal::store(&on_heap, 0, count))?;
        origin.wait_until(&heap, 0, Condition::Equal(count)).await?;
        assert_eq!(pages.get_value(len).await?, count);
        on_heap.put_signal(1, &vec![count; len], Signal::store(&in_pool, 0, count))?;
        origin.wait_until(&pages, 0, Condition::Equal(count)).await?;
        assert_eq!(heap.get_value(len).await?, count);
    }
    boxed.put_signal(1, &[7], Signal::add(&boxed, 0, 1))?;
    boxed.deliver(1).await?;
    assert_eq!(origin.recv::<u64>(1).await?[..2], [1, 7]);
    close(worlds).await
}

async fn a_signal_whose_data_is_refused_is_not_applied(worlds: Vec<World>) -> Result<()> {
    let (flags, flag) = share_zeros::<u64>(&worlds, 1).await?;
    for len in [1, 30_000] {
        let (region, remote) = share_zeros::<u64>(&worlds, len).await?;
        let revoking = region.revoke();
        let sent = remote.put_signal(0, &vec![1; len], Signal::add(&flag, 0, 1));
        assert!(is_zero(bytemuck::cast_slice(&revoking.await?)));
        fails(sent.and(worlds[0].flush().await), ErrorKind::Revoked);
        assert_eq!(flags.load(0).await?, 0);
    }
    close(worlds).await
}

async fn unanswered_signals_hold_up_nothing(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (owner, origin)) =
        (share_zeros::<u64>(&worlds, 2).await?, ends(&worlds)?);
    for count in 1..300 {
        owner.ready().await?;
        remote.put_signal(1, &[count], Signal::store(&remote, 0, count))?;
        origin.wait_until(&region, 0, Condition::Equal(count)).await?;
        if count % 50 == 0 {
            owner.ready().await?;
            assert_eq!(remote.get_value(1).await?, count);
        }
    }
    assert_eq!(*region.revoke().await?, [299, 299]);
    close(worlds).await
}

async fn a_full_queue_asks_for_the_answers_to_signals(worlds: Vec<World>) -> Result<()> {
    let ((_region, remote), (owner, origin)) =
        (share_zeros::<u64>(&worlds, 2).await?, ends(&worlds)?);
    remote.put_signal(1, &[1], Signal::store(&remote, 0, 1))?;
    let unreceived: Vec<_> = (0..7)
        .map(|_| Ok(owner.send(1, worlds[0].buf::<u8>(ANNOUNCED)?)))
        .collect::<Result<_>>()?;
    owner.ready().await?;
    owner.send_value(2, 0u8).await?;
    origin.recv_value::<u8>(2).await?;
    futures::join!(close_each(worlds), futures::future::join_all(unreceived))
        .0
        .into_iter()
        .collect()
}

async fn a_signal_keeps_its_order_on_a_chosen_lane(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u64>(&worlds, 20_000).await?;
    for lane in [worlds[0].endpoint().lane()?, worlds[0].endpoint().lane()?] {
        let remote = remote.on(&lane)?;
        drop(remote.accumulate_slice(0, &[5; 20_000], Reduction::REPLACE));
        remote.put_signal(0, &[], Signal::add(&remote, 19_999, 1))?;
        assert_eq!(remote.load(19_999).await?, 6);
    }
    close(worlds).await
}

async fn a_wait_fails_when_nothing_can_meet_it(mut worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u64>(&worlds, 2).await?;
    let (owner, victim, closer) = (worlds.remove(2), worlds.remove(1), worlds.remove(0));
    let wait = |rank, offset| {
        Ok::<_, Error>(owner.peer(rank)?.wait_until(&region, offset, Condition::Equal(1)))
    };
    let (on_victim, on_any) = (wait(1, 0)?, owner.wait_until(&region, 0, Condition::Equal(1)));
    let (mut on_closer, signalled, on_self) = (wait(0, 0)?, wait(0, 1)?, wait(2, 0)?);
    victim.abort();
    blames(on_victim.await, ErrorKind::PeerLost, 1);
    blames(on_any.await, ErrorKind::PeerLost, 1);
    assert_pending(&mut on_closer).await;
    Signal::store(&remote, 1, 1).send()?;
    let _closing = closer.close();
    blames(on_closer.await, ErrorKind::Closed, 0);
    assert_eq!((signalled.await?, wait(0, 1)?.await?), (1, 1));
    region.revoke().await?;
    fails(on_self.await, ErrorKind::Revoked);
    Ok(())
}

async fn bad_signals_and_waits_name_their_cause(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (owner, origin)) =
        (share_zeros::<u64>(&worlds, 2).await?, ends(&worlds)?);
    let (_frozen, read_only) = share(&worlds, worlds[1].buf::<u64>(2)?.freeze()).await?;
    let own = worlds[0].expose(worlds[0].buf::<u64>(1)?)?;
    let signal = Signal::store(&remote, 0, 1);
    fails(remote.put_signal(1, &[1, 1], signal), ErrorKind::OutOfBounds);
    fails(remote.put_signal(1, &[1], Signal::store(&remote, 2, 1)), ErrorKind::OutOfBounds);
    fails(read_only.put_signal(1, &[1], signal), ErrorKind::ReadOnly);
    fails(remote.put_signal(1, &[1], Signal::store(&read_only, 0, 1)), ErrorKind::ReadOnly);
    fails(Signal::add(&read_only, 0, 1).send(), ErrorKind::ReadOnly);
    assert!(
        own.put_signal(0, &[1], signal)
            .unwrap_err()
            .to_string()
            .contains("for the rank that gets the data")
    );
    let foreign = owner.wait_until(&remote, 0, Condition::Equal(1)).await;
    assert!(foreign.unwrap_err().to_string().contains("this rank's own memory"));
    fails(origin.wait_until(&region, 2, Condition::Equal(1)).await, ErrorKind::OutOfBounds);
    worlds[0].flush().await?;
    assert_eq!(*region.revoke().await?, [0, 0]);
    close(worlds).await
}

async fn a_notification_goes_by_itself(worlds: Vec<World>) -> Result<()> {
    for world in &worlds {
        for _ in 0..3000 {
            world.peer(0)?.notify(4).await?;
        }
        drop(world.peer(0)?.notify(5));
        assert_eq!(worlds[0].notified(5).await?.source(), world.rank());
    }
    worlds[0].notified_many(4, 3000 * worlds.len()).await?;
    close(worlds).await
}

async fn a_loop_of_ready_operations_keeps_the_network_moving(worlds: Vec<World>) -> Result<()> {
    let (region, own) =
        (worlds[1].expose(worlds[1].buf::<u64>(1)?)?, worlds[0].expose(worlds[0].buf::<u64>(1)?)?);
    // From here on, each rank does nothing but read its own memory, until the other side is done.
    let mut attach = worlds[0].peer(1)?.attach(region.token());
    let turn = async || Ok::<_, Error>((own.get_value(0).await?, region.load(0).await?).1);
    while !worlds[0].endpoint().pending().is_empty() {
        turn().await?;
    }
    drop((&mut attach).await?.store(0, 1));
    while turn().await? == 0 {}
    close(worlds).await
}
