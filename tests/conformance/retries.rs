//! What follows a cancelled collective or receive is in order, or is an error.

use futures::future::{join_all, maybe_done, try_join_all};
use rma_async::Message;
use rma_async::window::{Fence, Window};

use crate::support::*;

promises! {
    the_collective_after_a_cancelled_one_fails_on_every_rank([2, 3]);
    a_collective_that_is_dropped_unpolled_and_repeated_fails_on_every_rank([1, 2, 3]);
    a_retry_that_replaces_its_future_fails_on_every_rank([2, 3]);
    cancelling_any_of_several_receives_keeps_the_order([1, 2]);
    a_receive_that_moves_up_leaves_the_rest_of_its_buffer_alone([1, 2]);
    a_receive_that_moves_up_and_fails_leaves_its_buffer_and_the_order_alone([1, 2]);
    a_receive_from_any_rank_moves_up_among_the_messages_of_one_sender([3]);
    many_filled_receives_are_dropped_and_lose_nothing([2]);
}

async fn the_collective_after_a_cancelled_one_fails_on_every_rank(
    worlds: Vec<World>,
) -> Result<()> {
    let calls: [fn(&World) -> _; 4] = [
        |world| erased(world.barrier()),
        |world| erased(world.allreduce_value(1u64, Reduction::SUM)),
        |world| erased(world.split(0, 0)),
        |world| erased(Window::<u8, Fence>::allocate(world, 1)),
    ];
    for (call, has_ended) in calls.into_iter().flat_map(|call| [(call, false), (call, true)]) {
        let mut timed_out = Some(call(&worlds[0]));
        assert_pending(timed_out.as_mut().unwrap()).await;
        timed_out.take_if(|_| !has_ended);
        try_join_all(worlds[1..].iter().map(call)).await?;
        drop(timed_out);
        for next in join_all(worlds.iter().map(call)).await {
            blames(next, ErrorKind::Mismatch, 0);
        }
        try_join_all(worlds.iter().map(call)).await?;
    }
    close(worlds).await
}

async fn a_collective_that_is_dropped_unpolled_and_repeated_fails_on_every_rank(
    worlds: Vec<World>,
) -> Result<()> {
    let calls: [fn(&World) -> _; 13] = [
        |world| erased(world.barrier()),
        |world| erased(world.broadcast(0, world.buf::<u8>(LARGE).unwrap())),
        |world| erased(world.broadcast_value(0, 1u8)),
        |world| erased(world.allreduce(world.buf::<u64>(9).unwrap(), Reduction::SUM)),
        |world| erased(world.allreduce_value(1u64, Reduction::SUM)),
        |world| erased(world.reduce(0, &[1u64], Reduction::SUM)),
        |world| erased(world.allgather(&[1u8])),
        |world| erased(world.gather(0, &[1u8])),
        |world| erased(world.gather(world.size() - 1, &[1u8])),
        |world| erased(world.alltoall(world.buf::<u8>(6).unwrap())),
        |world| erased(world.split(0, 0)),
        |world| erased(Window::<u8, Fence>::allocate(world, 1)),
        |world| erased(Window::<u8, Fence>::from_buf(world, world.buf(1).unwrap())),
    ];
    for (call, has_ended) in calls.into_iter().flat_map(|call| [(call, false), (call, true)]) {
        let mut unpolled = Some(call(&worlds[0]));
        unpolled.take_if(|_| !has_ended);
        try_join_all(worlds[1..].iter().map(call)).await?;
        drop(unpolled);
        for next in join_all(worlds.iter().map(call)).await {
            blames(next, ErrorKind::Mismatch, 0);
        }
        try_join_all(worlds.iter().map(call)).await?;
    }
    close(worlds).await
}

async fn a_retry_that_replaces_its_future_fails_on_every_rank(worlds: Vec<World>) -> Result<()> {
    let call = |world: &World| world.allreduce_value(1u64, Reduction::SUM);
    let mut future = call(&worlds[0]);
    assert_pending(&mut future).await;
    future = call(&worlds[0]);
    try_join_all(worlds[1..].iter().map(call)).await?;
    for next in join_all([future].into_iter().chain(worlds[1..].iter().map(call))).await {
        blames(next, ErrorKind::Mismatch, 0);
    }
    try_join_all(worlds.iter().map(call)).await?;
    close(worlds).await
}

async fn cancelling_any_of_several_receives_keeps_the_order(worlds: Vec<World>) -> Result<()> {
    let ((to, from), receiver, mut random) = (ends(&worlds)?, last(&worlds), Random(7));
    let before = &pattern(LARGE, 9)[..];
    for _ in 0..24 {
        // Each receive gives its bytes, and has checked that a buffer of its own has come back with the rest intact.
        let receive = |random: &mut Random| -> Result<_> {
            let (buffer, way) = (receiver.buf_from(before)?, random.below(3));
            let start = buffer.as_ptr();
            let (own, new) = match way {
                0 => (Some(from.recv_into(1, buffer)), None),
                1 => (None, Some(from.recv::<u8>(1))),
                _ => (None, Some(receiver.recv::<u8>(1))),
            };
            Ok(async move {
                let Some(own) = own else { return new.unwrap().await.map(|it| it.to_vec()) };
                let message = own.await?;
                let (len, buffer) = (message.len(), message.into_buffer());
                assert!(buffer.as_ptr() == start && buffer[len..] == before[len..]);
                Ok(buffer[..len].to_vec())
            })
        };
        let mut receives = (0..5).map(|_| receive(&mut random)).collect::<Result<Vec<_>>>()?;
        let lens = [(); 4].map(|()| KINDS[random.below(3)]);
        let sends =
            (0..4).map(|salt| to.send_slice(1, &pattern(lens[salt], salt))).collect::<Vec<_>>();
        for _ in 0..1 + random.below(3) {
            for _ in 0..[0, 1, 3, 30, 200][random.below(5)] {
                step(&worlds).await;
            }
            drop(receives.remove(random.below(receives.len())));
        }
        while receives.len() < 4 {
            receives.push(receive(&mut random)?);
        }
        // The order in which they are awaited does not matter.
        for (salt, receive) in receives.into_iter().enumerate().rev() {
            assert_pattern(&receive.await?, lens[salt], salt);
        }
        try_join_all(sends).await?;
    }
    close(worlds).await
}

/// Returns once every message that `from` has sent to `to` so far has arrived.
async fn await_arrivals(from: &World, to: &World) -> Result<()> {
    from.peer(to.rank())?.send_value(2, 0u8).await?;
    to.peer(from.rank())?.recv_value::<u8>(2).await.map(drop)
}

/// Checks that `message` is `len` bytes of the pattern `salt`, in a buffer that held the pattern 9.
#[track_caller]
fn assert_only_the_start_is_written(message: Message<Buf<u8>>, len: usize, salt: usize) {
    assert_pattern(&message, len, salt);
    let buffer = message.into_buffer();
    assert!(buffer[len..] == pattern(buffer.len(), 9)[len..], "the rest has been overwritten");
}

async fn a_receive_that_moves_up_leaves_the_rest_of_its_buffer_alone(
    worlds: Vec<World>,
) -> Result<()> {
    let ((to, from), receiver) = (ends(&worlds)?, last(&worlds));
    let lens = [(0, 8), (8, 20_000), (8, ANNOUNCED), (8, LARGE), (ANNOUNCED, LARGE)];
    for ((short, long), way) in lens.into_iter().flat_map(|it| (0..4).map(move |way| (it, way))) {
        let (is_sent_first, is_read) = (way & 1 == 0, way & 2 == 0);
        let send = || [(short, 0), (long, 1), (long, 2)].map(|(len, salt)| pattern(len, salt));
        let send = || try_join_all(send().map(|data| to.send_slice(1, &data)));
        let early = is_sent_first.then(send);
        if is_sent_first {
            await_arrivals(&worlds[0], receiver).await?;
        }
        // The last receive has a message as long as the one before it, and moves up by two.
        let cancelled = [from.recv::<u8>(1), from.recv::<u8>(1)];
        let kept = from.recv_into(1, patterned(receiver, LARGE + 1, 9)?);
        let mut sends = Box::pin(maybe_done(early.unwrap_or_else(send)));
        await_arrivals(&worlds[0], receiver).await?;
        if is_read {
            sends.as_mut().await;
        }
        drop(cancelled);
        assert_only_the_start_is_written(kept.await?, short, 0);
        assert_pattern(&from.recv(1).await?, long, 1);
        assert_pattern(&from.recv(1).await?, long, 2);
        sends.as_mut().await;
        sends.as_mut().take_output().unwrap()?;
    }
    close(worlds).await
}

async fn a_receive_that_moves_up_and_fails_leaves_its_buffer_and_the_order_alone(
    worlds: Vec<World>,
) -> Result<()> {
    let ((to, from), receiver) = (ends(&worlds)?, last(&worlds));
    let cancelled = from.recv::<u8>(1);
    let too_short = from.recv_into(1, patterned(receiver, 50, 9)?);
    let rest = [(); 3].map(|()| from.recv::<u8>(1));
    let lens = [100, 50, 8];
    for (salt, len) in lens.into_iter().enumerate() {
        to.send_slice(1, &pattern(len, salt)).await?;
    }
    await_arrivals(&worlds[0], receiver).await?;
    drop(cancelled);
    assert_pattern(&too_short.await.unwrap_err().into_buffer().unwrap(), 50, 9);
    for (salt, receive) in rest.into_iter().enumerate() {
        assert_pattern(&receive.await?, lens[salt], salt);
    }
    close(worlds).await
}

async fn a_receive_from_any_rank_moves_up_among_the_messages_of_one_sender(
    worlds: Vec<World>,
) -> Result<()> {
    let receiver = &worlds[2];
    for (sender, len, salt) in [(0, 8, 0), (1, 100, 1), (1, 100, 2)] {
        worlds[sender].peer(2)?.send_slice(1, &pattern(len, salt)).await?;
        await_arrivals(&worlds[sender], receiver).await?;
    }
    let cancelled = [receiver.recv::<u8>(1), receiver.recv::<u8>(1)];
    let kept = receiver.recv_into(1, patterned(receiver, 100, 9)?);
    drop(cancelled);
    assert_only_the_start_is_written(kept.await?, 100, 1);
    assert_pattern(&receiver.recv(1).await?, 8, 0);
    assert_pattern(&receiver.recv(1).await?, 100, 2);
    close(worlds).await
}

/// Shifting the messages once for each drop would take hundreds of millions of steps.
async fn many_filled_receives_are_dropped_and_lose_nothing(worlds: Vec<World>) -> Result<()> {
    const COUNT: u32 = 20_000;
    let (to, from) = ends(&worlds)?;
    let receives: Vec<_> = (0..COUNT).map(|_| from.recv_value::<u32>(1)).collect();
    (0..COUNT).for_each(|number| drop(to.send_value(1, number)));
    to.send_value(2, 0u8).await?;
    from.recv_value::<u8>(2).await?;
    drop(receives);
    for number in 0..COUNT {
        assert_eq!(from.recv_value::<u32>(1).await?, number);
    }
    close(worlds).await
}
