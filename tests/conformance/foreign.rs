//! Memory that the program already has.

use std::sync::Arc;

use bytes::Bytes;
use rma_async::Frozen;

use crate::support::*;

promises! {
    it_can_be_sent_put_and_exposed([1, 2]);
    it_is_never_copied_into_the_heap([1, 2], |b| b.heap_limit(MIB));
    a_received_message_becomes_bytes_in_place([2]);
    an_owner_that_panics_as_it_is_dropped_harms_nothing([2]);
}

async fn it_can_be_sent_put_and_exposed(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    for len in [0].into_iter().chain(KINDS) {
        let owner: Arc<[u8]> = pattern(len + 1, 0).into();
        let frozen = Frozen::from_owner(owner.clone()).slice(1..)?;
        let (sent, received) = futures::join!(to.send(1, frozen.clone()), from.recv::<u8>(1));
        [&*sent?, &*received?].into_iter().for_each(|bytes| assert_pattern(bytes, len, 1));

        let theirs = to.alloc::<u8>(len).await?;
        assert_pattern(&theirs.put(0, frozen.clone()).await?, len, 1);
        assert_pattern(&theirs.get_vec(0, len).await?, len, 1);

        let (region, remote) = share(&worlds, frozen.thaw().unwrap_err()).await?;
        assert_pattern(&remote.get_vec(0, len).await?, len, 1);
        fails(remote.put_slice(0, &[]).await, ErrorKind::ReadOnly);
        assert_pattern(&region.revoke().await?, len, 1);
        until(&worlds, || Arc::strong_count(&owner) == 1).await;
    }
    let sums = to.alloc::<f64>(5000).await?;
    sums.accumulate(0, Frozen::from(vec![0.5; 5000]), Reduction::SUM).await?;
    assert_eq!(sums.get_value(4999).await?, 0.5);
    close(worlds).await
}

async fn it_is_never_copied_into_the_heap(worlds: Vec<World>) -> Result<()> {
    let ((to, from), len) = (ends(&worlds)?, 2 * MIB);
    let bytes = Bytes::from(pattern(len, 0));
    let room = last(&worlds).endpoint().pool(vec![0u8; len], len)?;
    let receive = from.recv_into(1, room.take([0])?);
    let (sent, received) = futures::join!(to.send(1, Frozen::from(bytes.clone())), receive);
    let mut pages = received?.into_buffer();
    assert_pattern(&pages[0], len, 0);

    pages[0].fill(0);
    let (region, remote) = share(&worlds, pages).await?;
    let put = remote.put(0, sent?).await?;
    assert_pattern(&region.revoke().await?[0], len, 0);

    let (region, remote) = share(&worlds, put).await?;
    assert_pattern(&remote.get_vec(MIB, 1000).await?, 1000, MIB);
    assert_eq!(region.revoke().await?.as_ptr(), bytes.as_ptr());
    close(worlds).await
}

async fn a_received_message_becomes_bytes_in_place(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    drop(to.send_slice(1, &pattern(LARGE, 0)));
    let frozen = from.recv::<u8>(1).await?.into_buffer().freeze();
    let (start, bytes) = (frozen.as_ptr(), Bytes::from(frozen));
    close(worlds).await?;
    assert_eq!(bytes.as_ptr(), start);
    assert_pattern(&bytes, LARGE, 0);
    Ok(())
}

async fn an_owner_that_panics_as_it_is_dropped_harms_nothing(worlds: Vec<World>) -> Result<()> {
    struct Spiteful(Vec<u8>);
    impl AsRef<[u8]> for Spiteful {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Spiteful {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let theirs = ends(&worlds)?.0.alloc(LARGE).await?;
    drop(theirs.put(0, Frozen::from_owner(Spiteful(pattern(LARGE, 0)))));
    theirs.flush().await?;
    assert_pattern(&theirs.get_vec(0, LARGE).await?, LARGE, 0);
    close(worlds).await
}
