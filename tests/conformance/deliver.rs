//! Handing a remote allocation to its host as a message.

use crate::support::*;

promises! {
    a_delivery_waits_for_the_puts_in_flight([1, 2]);
    a_delivery_is_received_with_no_copy([2], |b| b.heap_limit(4 * MIB));
    a_delivered_buffer_is_not_disturbed_by_later_boxes([2]);
    a_box_with_a_live_slice_is_given_back([1, 2]);
}

async fn a_delivery_waits_for_the_puts_in_flight(worlds: Vec<World>) -> Result<()> {
    let (host, sender) = ends(&worlds)?;
    for len in sizes() {
        let block = host.alloc::<u8>(len).await?;
        drop(block.put(0, patterned(&worlds[0], len / 2, 0)?));
        drop(block.put_slice(len / 2, &pattern(len - len / 2, len / 2)));
        let delivery = block.deliver(1);
        let message = match len % 2 {
            0 => sender.recv(1).await?,
            _ => sender.recv_into(1, last(&worlds).buf(len + 1)?).await?,
        };
        assert_pattern(&message, len, 0);
        delivery.await?;
    }
    close(worlds).await
}

async fn a_delivery_is_received_with_no_copy(worlds: Vec<World>) -> Result<()> {
    let (host, sender) = ends(&worlds)?;
    // The heap has no room for a copy, nor for a second round unless the first is freed.
    for value in 1..4u8 {
        let block = host.alloc::<u8>(3 * MIB).await?;
        block.put_value(MIB, value).await?;
        block.deliver(1).await?;
        assert_eq!(sender.recv::<u8>(1).await?[MIB - 1..=MIB], [0, value]);
    }
    close(worlds).await
}

async fn a_delivered_buffer_is_not_disturbed_by_later_boxes(worlds: Vec<World>) -> Result<()> {
    let (host, sender) = ends(&worlds)?;
    let mut kept = Vec::new();
    for salt in 0..40 {
        let block = host.alloc::<u8>(100_000).await?;
        block.put_slice(0, &pattern(100_000, salt)).await?;
        if salt % 4 == 0 {
            block.deliver(1).await?;
            kept.push((sender.recv::<u8>(1).await?, salt));
        }
    }
    close(worlds).await?;
    kept.iter().for_each(|(message, salt)| assert_pattern(message, 100_000, *salt));
    Ok(())
}

async fn a_box_with_a_live_slice_is_given_back(worlds: Vec<World>) -> Result<()> {
    let (host, sender) = ends(&worlds)?;
    let block = host.alloc::<u32>(2).await?;
    let part = block.slice(1..)?;
    let failed = block.deliver(1).await.unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::InvalidInput);
    part.put_value(0, 7).await?;
    drop(part);
    failed.into_buffer().expect("it comes back").deliver(1).await?;
    fails(sender.recv::<f32>(1).await, ErrorKind::Mismatch);
    assert_eq!(*sender.recv::<u32>(1).await?, [0, 7]);
    close(worlds).await
}
