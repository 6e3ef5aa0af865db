//! What follows a cancelled collective or receive is in order, or is an error.

use futures::future::{join_all, try_join_all};
use rma_async::window::{Fence, Window};

use crate::support::*;

promises! {
    the_collective_after_a_cancelled_one_fails_on_every_rank([2, 3]);
    a_collective_that_is_repeated_unpolled_is_one_too_many([2]);
    cancelling_any_of_several_receives_keeps_the_order([1, 2]);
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
    // One that was never awaited is not expected to be called again.
    drop(worlds[0].barrier());
    barrier(&worlds[1..]).await?;
    barrier(&worlds).await?;
    close(worlds).await
}

async fn a_collective_that_is_repeated_unpolled_is_one_too_many(worlds: Vec<World>) -> Result<()> {
    drop(worlds[0].allreduce_value(1u64, Reduction::SUM));
    let repeated = worlds[0].allreduce_value(1u64, Reduction::SUM);
    assert_eq!(worlds[1].allreduce_value(2u64, Reduction::SUM).await?, 3);
    let closing = close_each(worlds);
    fails(futures::future::join(repeated, closing).await.0, ErrorKind::Closed);
    Ok(())
}

async fn cancelling_any_of_several_receives_keeps_the_order(worlds: Vec<World>) -> Result<()> {
    let ((to, from), receiver, mut random) = (ends(&worlds)?, last(&worlds), Random(7));
    for _ in 0..24 {
        // Each receive gives its bytes, and has checked that a buffer of its own has come back.
        let receive = |random: &mut Random| -> Result<_> {
            let (buffer, way) = (receiver.buf::<u8>(LARGE)?, random.below(3));
            let start = buffer.as_ptr();
            let (own, new) = match way {
                0 => (Some(from.recv_into(1, buffer)), None),
                1 => (None, Some(from.recv::<u8>(1))),
                _ => (None, Some(receiver.recv::<u8>(1))),
            };
            Ok(async move {
                let Some(own) = own else { return new.unwrap().await };
                Ok(own.await?).inspect(|message| assert_eq!(message.as_ptr(), start))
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
