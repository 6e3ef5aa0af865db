//! Tagged send and receive.

use crate::support::*;

promises! {
    a_message_of_any_size_arrives_whichever_side_starts([1, 2]);
    a_message_fills_the_start_of_a_given_buffer([1, 2]);
    a_small_send_needs_no_receive_and_a_large_one_waits([2]);
    a_receive_from_any_rank_names_the_sender([4]);
    one_tag_keeps_its_order_across_eager_rendezvous_and_delivery([1, 2]);
    tags_do_not_wait_for_each_other([2]);
    a_message_that_does_not_fit_its_receive_stays_queued([1, 2]);
    a_message_too_large_for_the_heap_stays_queued([2], |b| b.heap_limit(MIB));
}

async fn a_message_of_any_size_arrives_whichever_side_starts(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    for len in sizes() {
        let early = sender.recv::<u8>(1);
        let source = receiver.send(1, patterned(&worlds[0], len, len)?.freeze()).await?;
        assert_pattern(&early.await?, len, len);
        let send = receiver.send_slice(2, &source);
        receiver.send_value(3, 0u8).await?;
        sender.recv_value::<u8>(3).await?;
        assert_pattern(&sender.recv(2).await?, len, len);
        send.await?;
    }
    close(worlds).await
}

async fn a_message_fills_the_start_of_a_given_buffer(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    for len in sizes() {
        let receive = sender.recv_into(1, last(&worlds).buf::<u8>(len + 9)?);
        receiver.send(1, patterned(&worlds[0], len, len)?).await?;
        let message = receive.await?;
        assert_pattern(&message, len, len);
        assert_eq!(message.into_buffer()[len..], [0; 9]);
    }
    close(worlds).await
}

async fn a_small_send_needs_no_receive_and_a_large_one_waits(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    receiver.send_slice(1, &pattern(EAGER_LIMITS[0], 0)).await?;
    let mut large = receiver.send_slice(2, &pattern(ANNOUNCED, 0));
    assert_pending(&mut large).await;
    assert_pattern(&sender.recv(2).await?, ANNOUNCED, 0);
    large.await?;
    close(worlds).await
}

async fn a_receive_from_any_rank_names_the_sender(worlds: Vec<World>) -> Result<()> {
    for len in KINDS {
        for world in &worlds {
            drop(world.peer(0)?.send(9, patterned(world, len, world.rank())?));
        }
        let mut sources = Vec::new();
        for _ in 0..2 {
            let (new, given) = (worlds[0].recv(9), worlds[0].recv_into(9, worlds[0].buf(len)?));
            for message in [new.await?, given.await?] {
                assert_pattern(&message, len, message.source());
                sources.push((message.source(), message.tag()));
            }
        }
        sources.sort_unstable();
        assert_eq!(sources, [(0, 9), (1, 9), (2, 9), (3, 9)]);
    }
    close(worlds).await
}

async fn one_tag_keeps_its_order_across_eager_rendezvous_and_delivery(
    worlds: Vec<World>,
) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    let lens = || [LARGE, 8, 20_000, 8, 8].into_iter().cycle().take(30).enumerate();
    let early: Vec<_> = (0..15).map(|_| sender.recv::<u8>(1)).collect();
    for (salt, len) in lens() {
        let data = patterned(&worlds[0], len, salt)?;
        if salt % 3 == 0 {
            let block = receiver.alloc(len).await?;
            drop(block.put(0, data));
            drop(block.deliver(1));
        } else {
            drop(receiver.send(1, data));
        }
    }
    let receives = early.into_iter().chain(std::iter::repeat_with(|| sender.recv(1)));
    for ((salt, len), receive) in lens().zip(receives) {
        assert_pattern(&receive.await?, len, salt);
    }
    close(worlds).await
}

async fn tags_do_not_wait_for_each_other(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    let tags = [0, 1, 1 << 32, 1 << 63, u64::MAX];
    for (salt, tag) in tags.into_iter().enumerate() {
        drop(receiver.send_slice(tag, &pattern(KINDS[salt % 3], salt)));
    }
    for (salt, tag) in tags.into_iter().enumerate().rev() {
        assert_pattern(&sender.recv(tag).await?, KINDS[salt % 3], salt);
    }
    close(worlds).await
}

async fn a_message_that_does_not_fit_its_receive_stays_queued(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    for len in KINDS {
        let short = sender.recv_into(1, patterned(last(&worlds), len - 1, 7)?);
        drop(receiver.send_slice(1, &pattern(len, 1)));
        drop(receiver.send_value(1, 42u8));
        let failed = short.await.unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Mismatch);
        assert_pattern(&failed.into_buffer().expect("it comes back"), len - 1, 7);
        blames(sender.recv::<i8>(1).await, ErrorKind::Mismatch, 0);
        blames(sender.recv::<u64>(1).await, ErrorKind::Mismatch, 0);
        blames(sender.recv_value::<u8>(1).await, ErrorKind::Mismatch, 0);
        assert_pattern(&sender.recv(1).await?, len, 1);
        assert_eq!(sender.recv_value::<u8>(1).await?, 42);
    }
    close(worlds).await
}

async fn a_message_too_large_for_the_heap_stays_queued(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    for len in KINDS {
        let ballast = worlds[1].buf::<u8>(MIB)?;
        let send = receiver.send_slice(1, &pattern(len, 1));
        fails(sender.recv::<u8>(1).await, ErrorKind::OutOfMemory);
        drop(ballast);
        assert_pattern(&sender.recv(1).await?, len, 1);
        send.await?;
    }
    close(worlds).await
}
