//! Safe programs that try to reach memory that is not theirs, or to see it change under a slice.

use std::cell::Cell;
use std::hint::black_box;
use std::mem::forget;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::executor::block_on;
use futures::future::try_join;
use rma_async::window::{LocalLock, Locks, Mode, Pscw, Window};
use rma_async::{Frozen, Pod};

use crate::support::*;

promises! {
    a_batch_that_a_waker_has_interrupted_spares_a_delivered_box([1, 2], |b| b.spin(Duration::ZERO));
    a_future_that_a_waker_has_interrupted_spares_the_next([1], |b| b.spin(Duration::ZERO));
    a_forgotten_lock_or_access_epoch_gives_nobody_a_slice([2]);
    a_thread_that_puts_across_an_unlock_never_touches_the_slice([2]);
    a_local_lock_outlasts_its_window_and_its_world([2]);
    a_local_lock_that_feeds_a_put_is_held_while_it_is_read([2]);
    an_as_ref_that_changes_its_answer_gives_one_whole_answer([1, 2]);
    a_lessee_that_is_cut_off_changes_no_delivered_buffer([2]);
    retiring_a_part_of_a_buffer_spares_the_other_parts([2]);
    a_reader_that_is_cut_off_never_sees_a_thawed_buffer_change([2]);
    the_buffer_of_a_cancelled_receive_shows_only_the_message([1, 2]);
    a_message_of_a_pipe_outlasts_later_writes_both_ends_and_the_world([1, 2]);
}

thread_local! {
    static IS_PROVOKED: Cell<bool> = const { Cell::new(false) };
}

/// A waker that panics once if it is woken within [`provoked`].
struct Spiteful;

impl Wake for Spiteful {
    fn wake(self: Arc<Self>) {
        if IS_PROVOKED.replace(false) {
            resume_unwind(Box::new(()));
        }
    }
}

/// Runs `call`, and carries on if it panics.
fn provoked<R>(call: impl FnOnce() -> R) {
    IS_PROVOKED.set(true);
    drop(catch_unwind(AssertUnwindSafe(call)));
    IS_PROVOKED.set(false);
}

fn poll_with<F: Future + Unpin>(future: &mut F, waker: &Waker) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(waker))
}

/// With a progress thread and no spinning, one poll leaves the waker with the engine.
fn park_spitefully<F: Future + Unpin>(future: &mut F) {
    assert!(poll_with(future, &Arc::new(Spiteful).into()).is_pending());
}

async fn pair<T: Pod, M: Mode>(
    worlds: &[World],
    len: usize,
) -> Result<(Window<T, M>, Window<T, M>)> {
    try_join(Window::allocate(&worlds[0], len), Window::allocate(&worlds[1], len)).await
}

async fn let_stragglers_land(worlds: &[World]) {
    for _ in 0..200 {
        step(worlds).await;
    }
}

async fn a_batch_that_a_waker_has_interrupted_spares_a_delivered_box(
    worlds: Vec<World>,
) -> Result<()> {
    let (host, sender) = ends(&worlds)?;
    let (gift, other) = (host.alloc::<u8>(8).await?, host.alloc::<u8>(20_000).await?);
    let mut batch = host.batch();
    batch.put(&gift, 0, &[1])?;
    let mut receive = sender.recv::<u8>(1);
    park_spitefully(&mut receive);
    // The delivery sends the put and seals the box, which wakes its receive.
    provoked(|| gift.deliver(1));
    let mut message = receive.await?;
    assert_eq!(message[0], 1);
    message[0] = 9;
    batch.put(&other, 0, &[2])?;
    batch.finish().await?;
    assert_eq!(black_box(&*message)[0], 9, "the batch wrote to a box that had been delivered");
    assert_eq!(other.get_value(0).await?, 2);
    close(worlds).await
}

async fn a_future_that_a_waker_has_interrupted_spares_the_next(worlds: Vec<World>) -> Result<()> {
    let (own, region) = (worlds[0].peer(0)?, worlds[0].expose(worlds[0].buf::<u8>(LARGE)?)?);
    for _ in 0..50 {
        let mut notice = own.notified(1);
        park_spitefully(&mut notice);
        // Whoever copies the last chunk ends both operations under one lock.
        let mut put = region.put_notify(0, worlds[0].buf::<u8>(LARGE)?, 1);
        provoked(|| while poll_with(&mut put, Waker::noop()).is_pending() {});
        // It fails at the call, in the entry of the table that was vacated last.
        let mut next = region.put_value(LARGE, 0);
        provoked(|| poll_with(&mut put, Waker::noop()));
        let outcome = poll_times(&mut next, 30).await.expect("another future took its entry");
        fails(outcome, ErrorKind::OutOfBounds);
        notice.await?;
    }
    close(worlds).await
}

async fn a_forgotten_lock_or_access_epoch_gives_nobody_a_slice(worlds: Vec<World>) -> Result<()> {
    let (zero, one) = pair::<u64, Locks>(&worlds, 1).await?;
    forget(zero.lock_local().await?);
    assert!(one.try_lock(0).await?.is_none() && one.try_lock_shared(0).await?.is_none());

    let lock = zero.lock(1).await?;
    let kept = Remote::clone(&lock);
    forget(lock);
    let mut local = one.lock_local();
    kept.put_value(0, 1).await?;
    assert_pending(&mut local).await;
    assert!(zero.free().await.unwrap_err().into_buffer().is_none());

    let (origin, target) = pair::<u64, Pscw>(&worlds, 1).await?;
    let mut wait = target.post([0]).await?.wait();
    let access = origin.start([1]).await?;
    let part = access.target(1).await?;
    forget(access);
    part.put_value(0, 1).await?;
    assert_pending(&mut wait).await;

    drop(worlds[0].clone().close());
    blames(local.await, ErrorKind::Poisoned, 0);
    assert!(wait.await.is_err());
    close(worlds).await
}

async fn a_thread_that_puts_across_an_unlock_never_touches_the_slice(
    worlds: Vec<World>,
) -> Result<()> {
    const LEN: usize = 100_000;
    let (origin, owner) = pair::<u8, Locks>(&worlds, LEN).await?;
    for _ in 0..10 {
        let lock = origin.lock(1).await?;
        let (kept, puts) = (Remote::clone(&lock), Arc::new(AtomicUsize::new(0)));
        let counted = puts.clone();
        let thread = std::thread::spawn(move || {
            let ones = vec![1; LEN];
            loop {
                match block_on(kept.put_slice(0, &ones)) {
                    Ok(()) => _ = counted.fetch_add(1, Relaxed),
                    Err(error) => return error.kind(),
                }
            }
        });
        until(&worlds, || puts.load(Relaxed) > 0 || thread.is_finished()).await;
        drop(lock);
        let mut part = owner.lock_local().await?;
        part.fill(0);
        assert_eq!(thread.join().unwrap(), ErrorKind::OutsideEpoch);
        assert!(is_zero(&part));
        part.unlock().await?;
    }
    close(worlds).await
}

async fn a_local_lock_outlasts_its_window_and_its_world(worlds: Vec<World>) -> Result<()> {
    let (zero, one) = pair::<u8, Locks>(&worlds, LARGE).await?;
    let mut part = zero.lock_local().await?;
    part.copy_from_slice(&pattern(LARGE, 1));
    drop(zero);
    let mut asked = one.lock(0);
    assert_pending(&mut asked).await;
    worlds[0].clone().abort();
    assert!(asked.await.is_err());
    let next = worlds[0].buf::<u8>(LARGE)?;
    drop((one, worlds));
    assert_pattern(&part, LARGE, 1);
    part.fill(1);
    assert!(is_zero(&next));
    Ok(())
}

async fn a_local_lock_that_feeds_a_put_is_held_while_it_is_read(worlds: Vec<World>) -> Result<()> {
    /// Dropping it enters the engine, on whichever thread ends the put.
    struct Locked(LocalLock<u8>);
    impl AsRef<[u8]> for Locked {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let (zero, one) = pair::<u8, Locks>(&worlds, LARGE).await?;
    let (theirs, mut part) = (ends(&worlds)?.0.alloc::<u8>(LARGE).await?, zero.lock_local().await?);
    part.copy_from_slice(&pattern(LARGE, 1));
    let asked = one.lock(0);
    drop(theirs.put(0, Frozen::<u8>::from_owner(Locked(part))));
    let lock = asked.await?;
    lock.put(0, worlds[1].buf::<u8>(LARGE)?).await?;
    lock.unlock().await?;
    theirs.flush().await?;
    assert_pattern(&theirs.get_vec(0, LARGE).await?, LARGE, 1);
    close(worlds).await
}

async fn an_as_ref_that_changes_its_answer_gives_one_whole_answer(
    worlds: Vec<World>,
) -> Result<()> {
    struct Fickle(AtomicUsize, [Vec<u8>; 2]);
    impl AsRef<[u8]> for Fickle {
        fn as_ref(&self) -> &[u8] {
            &self.1[self.0.fetch_add(1, Relaxed) % 2]
        }
    }
    let answers = [pattern(3, 1), pattern(20_000, 2)];
    let fickle = || Fickle(AtomicUsize::new(0), answers.clone());
    let (to, from) = ends(&worlds)?;

    // An owner is asked once.
    let (theirs, frozen) = (to.alloc::<u8>(3).await?, Frozen::<u8>::from_owner(fickle()));
    assert_pattern(&theirs.put(0, frozen.clone()).await?, 3, 1);
    assert_pattern(&theirs.get_vec(0, 3).await?, 3, 1);
    assert_pattern(&frozen, 3, 1);

    // A message is asked at each poll.
    let mut reader = from.pipe_reader::<u8>("pipe", 128)?;
    let mut writer = to.pipe_writer::<u8>("pipe").await?;
    for polls in 1..5 {
        writer.send([7u8; 128]).await?;
        let first = reader.recv().await?.expect("the pipe has not ended");
        let mut waiting = Box::pin(writer.send(fickle()));
        assert!(poll_times(&mut waiting, polls).await.is_none());
        assert_eq!(*first, [7; 128]);
        drop(first);
        waiting.await?;
        let second = reader.recv().await?.expect("the pipe has not ended");
        assert!(answers.contains(&second.to_vec()));
    }
    close(worlds).await
}

async fn a_lessee_that_is_cut_off_changes_no_delivered_buffer(worlds: Vec<World>) -> Result<()> {
    let (host, sender) = ends(&worlds)?;
    // All three lie in one lease.
    grow_leases(&host).await?;
    let sealed = host.alloc::<u8>(20_000).await?;
    let (unsealed, busy) = (host.alloc::<u8>(LARGE / 2).await?, host.alloc::<u8>(LARGE).await?);
    sealed.put_slice(0, &pattern(20_000, 1)).await?;
    sealed.deliver(1).await?;
    let message = sender.recv::<u8>(1).await?;

    drop(unsealed.put(0, patterned(&worlds[0], LARGE / 2, 3)?));
    let (delivery, receive) = (unsealed.deliver(2), sender.recv::<u8>(2));
    let put = busy.put(0, patterned(&worlds[0], LARGE, 2)?);
    sender.disconnect();
    match receive.await {
        Ok(whole) => assert_pattern(&whole, LARGE / 2, 3),
        cut_off => blames(cut_off, ErrorKind::PeerLost, 0),
    }
    drop((put.await, delivery));
    assert_pattern(&message, 20_000, 1);

    drop(message);
    let next = worlds[1].buf::<u8>(MIB)?;
    blames(host.closed().await, ErrorKind::PeerLost, 1);
    assert!(busy.put_value(0, 1).await.is_err());
    let_stragglers_land(&worlds).await;
    assert!(is_zero(&next));
    Ok(())
}

async fn retiring_a_part_of_a_buffer_spares_the_other_parts(worlds: Vec<World>) -> Result<()> {
    // The parts share pages.
    let mut front = patterned(&worlds[1], 1001 + LARGE + 1001, 0)?;
    let back = front.split_off(1001 + LARGE)?;
    let middle = front.split_off(1001)?;
    let exposed = middle.as_ptr_range();
    let (region, remote) = share(&worlds, middle).await?;
    let put = remote.put(0, patterned(&worlds[0], LARGE, 2)?);
    let revoke = region.revoke();
    worlds[1].peer(0)?.disconnect();
    let middle = revoke.await?;
    // A copy is not the part that follows.
    let is_copy = middle.as_ptr() != exposed.start;
    assert_eq!(front.join(middle).is_err(), is_copy);
    drop(put.await);
    let_stragglers_land(&worlds).await;
    assert_pattern(&front[..1001], 1001, 0);
    assert_pattern(&back, 1001, 1001 + LARGE);

    drop((front, back));
    let next = (0..4).map(|_| worlds[1].buf::<u8>(LARGE)).collect::<Result<Vec<_>>>()?;
    for buffer in &next {
        let range = buffer.as_ptr_range();
        assert!(!is_copy || range.end <= exposed.start || exposed.end <= range.start);
        assert!(is_zero(buffer));
    }
    Ok(())
}

async fn a_reader_that_is_cut_off_never_sees_a_thawed_buffer_change(
    worlds: Vec<World>,
) -> Result<()> {
    let data = patterned(&worlds[1], LARGE + 1, 0)?.freeze();
    let (region, remote) = share(&worlds, data.slice(1..)?).await?;
    let get = remote.get(0, worlds[0].buf::<u8>(LARGE)?);
    let revoke = region.revoke();
    worlds[1].peer(0)?.disconnect();
    assert_pattern(&revoke.await?, LARGE, 1);
    // It thaws only if the reader is known to have stopped.
    let mut thawed = data.thaw();
    match &mut thawed {
        Ok(buffer) => buffer.fill(0),
        Err(frozen) => assert_pattern(frozen, LARGE + 1, 0),
    }
    match get.await {
        Ok(read) => assert_pattern(&read, LARGE, 1),
        Err(failed) => assert!(
            matches!(failed.error().kind(), ErrorKind::Revoked | ErrorKind::PeerLost),
            "{failed}"
        ),
    }
    Ok(())
}

async fn the_buffer_of_a_cancelled_receive_shows_only_the_message(
    worlds: Vec<World>,
) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    for (len, at) in KINDS.into_iter().flat_map(|len| [0, 1, 64].map(|at| (len, at))) {
        let mut front = patterned(last(&worlds), at + len + 100, 1)?;
        let cancelled = sender.recv_into(1, front.split_off(at)?);
        receiver.send(1, patterned(&worlds[0], len, 2)?).await?;
        // Frames of one sender keep their order, so the first receive has been filled after this.
        receiver.send_value(2, 0u8).await?;
        sender.recv_value::<u8>(2).await?;
        drop(cancelled);
        let buffer = sender.recv::<u8>(1).await?.into_buffer();
        assert!(buffer.as_ptr().addr().is_multiple_of(64));
        assert_pattern(&buffer, len, 2);
        assert_pattern(&front, at, 1);
    }
    close(worlds).await
}

async fn a_message_of_a_pipe_outlasts_later_writes_both_ends_and_the_world(
    worlds: Vec<World>,
) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    let mut reader = from.pipe_reader::<u8>("old", 1024)?;
    let mut writer = to.pipe_writer::<u8>("old").await?;
    writer.send(pattern(256, 1)).await?;
    let kept = reader.recv().await?.expect("the pipe has not ended");
    for len in (1..=768).step_by(59) {
        let mut room = writer.reserve(len).await?;
        room.fill(0xff);
        room.commit()?;
        assert_eq!(reader.recv().await?.expect("the pipe has not ended").len(), len);
    }
    let mut room = writer.reserve(768).await?;
    drop(reader);
    room.fill(0xff);

    // A later pipe has none of that memory.
    let new_reader = from.pipe_reader::<u8>("new", 1024)?;
    let mut new_writer = to.pipe_writer::<u8>("new").await?;
    assert!(is_zero(&new_writer.reserve(1024).await?));
    fails(room.commit(), ErrorKind::BrokenPipe);

    drop((writer, new_writer, new_reader, to, from));
    close(worlds).await?;
    std::thread::spawn(move || assert_pattern(&kept, 256, 1)).join().unwrap();
    Ok(())
}
