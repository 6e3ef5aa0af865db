//! One of each kind of operation that has to wait.

use rma_async::{Result, World};

use crate::support::{MIB, attach_sent, other};

/// Both ranks of a world of two run this.
pub async fn tour(world: World) -> Result<()> {
    let (peer, ours) = (other(&world), world.rank() as u8 + 1);
    let is_theirs = |bytes: &[u8]| *bytes == *vec![peer.rank() as u8 + 1; 2 * MIB];
    let region = world.expose(world.buf::<u8>(2 * MIB)?)?;
    peer.send_value(1, region.token()).await?;
    let remote = attach_sent::<u8>(&peer, 1).await?;
    let tile = remote.put_notify(0, world.buf_from(&vec![ours; 2 * MIB])?, 2).await?;
    peer.notified(2).await?;
    assert!(is_theirs(&region.revoke().await?));

    let send = peer.send(3, tile);
    assert!(is_theirs(&peer.recv::<u8>(3).await?));
    let theirs = peer.alloc::<u8>(2 * MIB).await?;
    theirs.put(0, send.await?).await?;
    theirs.deliver(4).await?;
    assert!(is_theirs(&peer.recv::<u8>(4).await?));

    world.flush().await?;
    world.barrier().await?;
    world.close().await
}

pub async fn tour_both([zero, one]: [World; 2]) {
    futures::try_join!(tour(zero), tour(one)).unwrap();
}
