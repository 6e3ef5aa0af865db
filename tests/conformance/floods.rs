//! Traffic that nobody has asked for yet blocks nothing else, and holds little memory.

use crate::support::*;

/// How many unreceived messages a receiver holds for one sender.
const MESSAGE_CREDIT: u32 = 1 << 16;

promises! {
    a_flood_of_eager_bytes_waits_at_its_sender([2]);
    a_flood_beyond_the_message_credit_blocks_nothing([2]);
    a_huge_put_does_not_hold_up_small_operations([2]);
}

/// Messages that are awaited before and after they are sent, a get and a barrier all finish.
async fn other_traffic_passes(worlds: &[World]) -> Result<()> {
    let (receiver, sender) = ends(worlds)?;
    let early = sender.recv_value::<u32>(2);
    for (tag, value) in [(2, 20u32), (3, 30), (3, 31), (4, 40)] {
        drop(receiver.send_value(tag, value));
    }
    assert_eq!(early.await?, 20);
    assert_eq!(sender.recv_value::<u32>(3).await?, 30);
    assert_eq!(*worlds[1].recv::<u32>(4).await?, [40]);
    assert_eq!(sender.recv_value::<u32>(3).await?, 31);
    let (_region, remote) = share(worlds, worlds[1].buf_from(&[5u8])?).await?;
    assert_eq!(remote.get_value(0).await?, 5);
    barrier(worlds).await
}

async fn a_flood_of_eager_bytes_waits_at_its_sender(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    let mut sends: Vec<_> = (0..1000).map(|n| receiver.send_slice(1, &pattern(EAGER, n))).collect();
    other_traffic_passes(&worlds).await?;
    assert_pending(&mut sends[MIB / EAGER]).await;
    until(&worlds, || used(&worlds[1]) == 0).await;
    for (salt, send) in sends.into_iter().enumerate() {
        assert_pattern(&sender.recv(1).await?, EAGER, salt);
        send.await?;
    }
    close(worlds).await
}

async fn a_flood_beyond_the_message_credit_blocks_nothing(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    (0..MESSAGE_CREDIT).for_each(|number| drop(receiver.send_value(1, number)));
    let mut held_back = receiver.send_value(1, MESSAGE_CREDIT);
    other_traffic_passes(&worlds).await?;
    other_traffic_passes(&worlds).await?;
    // So many are asked for and given up that the sender is told to forget them, and the early one is asked for again.
    let early = sender.recv_value::<u32>(5);
    let waits = worlds[0].endpoint().stats().credit_waits();
    (100..3000).for_each(|tag| drop(sender.recv::<u8>(tag)));
    drop(receiver.send_value(5, 50u32));
    assert_eq!(early.await?, 50);
    assert_pending(&mut held_back).await;
    assert_eq!(
        worlds[0].endpoint().stats().credit_waits(),
        waits,
        "one that was asked for was announced"
    );
    for number in 0..=MESSAGE_CREDIT {
        assert_eq!(sender.recv_value::<u32>(1).await?, number);
    }
    held_back.await?;
    close(worlds).await
}

async fn a_huge_put_does_not_hold_up_small_operations(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u8>(&worlds, 16 * MIB).await?;
    let put = remote.put(0, patterned(&worlds[0], 16 * MIB, 1)?);
    other_traffic_passes(&worlds).await?;
    put.await?;
    assert_pattern(&region.revoke().await?, 16 * MIB, 1);
    close(worlds).await
}
