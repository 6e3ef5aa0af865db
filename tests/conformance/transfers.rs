//! Put and get.

use futures::future::try_join_all;

use crate::support::*;

promises! {
    a_put_of_any_size_lands_exactly_where_it_is_aimed([1, 2]);
    a_get_of_any_size_reads_exactly_what_it_is_aimed_at([1, 2]);
    slices_and_values_are_copied_at_the_call([1, 2]);
    one_frozen_buffer_feeds_many_puts_and_then_thaws([2]);
    a_slice_of_a_remote_has_its_own_offsets_and_bounds([1, 2]);
    the_parts_of_a_split_buffer_travel_apart_and_rejoin([2]);
    a_put_goes_on_without_being_polled([2]);
    a_third_rank_sees_a_put_that_has_resolved([3]);
}

async fn a_put_of_any_size_lands_exactly_where_it_is_aimed(worlds: Vec<World>) -> Result<()> {
    for len in sizes() {
        let (region, remote) = share_zeros::<u8>(&worlds, len + 10).await?;
        assert_pattern(&remote.put(3, patterned(&worlds[0], len, len)?).await?, len, len);
        let target = region.revoke().await?;
        assert_pattern(&target[3..3 + len], len, len);
        assert!(is_zero(&target[..3]) && is_zero(&target[3 + len..]));
    }
    close(worlds).await
}

async fn a_get_of_any_size_reads_exactly_what_it_is_aimed_at(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share(&worlds, patterned(last(&worlds), 2 * MIB, 0)?).await?;
    for len in sizes() {
        let mut buffer = worlds[0].buf::<u8>(len + 64)?;
        let guard = buffer.split_off(len)?;
        assert_pattern(&remote.get(5, buffer).await?, len, 5);
        assert!(is_zero(&guard));
    }
    close(worlds).await
}

async fn slices_and_values_are_copied_at_the_call(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u8>(&worlds, 2 * MIB).await?;
    for len in sizes() {
        let mut data = pattern(len, len);
        let put = remote.put_slice(1, &data);
        data.fill(0);
        put.await?;
        assert_pattern(&remote.get_vec(1, len).await?, len, len);
    }
    let (_region, triples) = share_zeros::<[u16; 3]>(&worlds, 3).await?;
    triples.put_value(1, [1, 2, 3]).await?;
    assert_eq!(triples.get_value(1).await?, [1, 2, 3]);
    assert_eq!(triples.get_vec(0, 3).await?, [[0; 3], [1, 2, 3], [0; 3]]);
    close(worlds).await
}

async fn one_frozen_buffer_feeds_many_puts_and_then_thaws(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u8>(&worlds, 3 * LARGE).await?;
    let source = patterned(&worlds[0], LARGE, 0)?.freeze();
    let puts = [source.clone(), source.slice(7..)?, source.slice(..9)?];
    let puts = try_join_all(puts.into_iter().zip(0..).map(|(b, at)| remote.put(at * LARGE, b)));
    assert_pattern(&source, LARGE, 0);
    let source = source.thaw().expect_err("the puts hold it");
    drop(puts.await?);
    assert_pattern(&source.thaw().expect("nothing else holds it"), LARGE, 0);
    let target = region.revoke().await?;
    assert_pattern(&target[..LARGE], LARGE, 0);
    assert_pattern(&target[LARGE..2 * LARGE - 7], LARGE - 7, 7);
    assert_pattern(&target[2 * LARGE..][..9], 9, 0);
    close(worlds).await
}

async fn a_slice_of_a_remote_has_its_own_offsets_and_bounds(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u32>(&worlds, 8).await?;
    let inner = remote.slice(2..7)?.slice(1..=2)?;
    assert_eq!((inner.len(), inner.rank()), (2, worlds.len() - 1));
    inner.put_value(0, 5).await?;
    inner.fetch_add(1, 6).await?;
    fails(inner.put_value(2, 9).await, ErrorKind::OutOfBounds);
    fails(inner.load(2).await, ErrorKind::OutOfBounds);
    fails(inner.slice(..3), ErrorKind::OutOfBounds);
    let failed = inner.put(1, worlds[0].buf_from(&[8, 9])?).await.unwrap_err();
    assert_eq!(*failed.into_buffer().expect("it comes back"), [8, 9]);
    assert_eq!(*region.revoke().await?, [0, 0, 0, 5, 6, 0, 0, 0]);
    close(worlds).await
}

async fn the_parts_of_a_split_buffer_travel_apart_and_rejoin(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share(&worlds, patterned(&worlds[1], LARGE, 0)?).await?;
    let mut front = worlds[0].buf::<u8>(LARGE)?;
    let back = front.split_off(1001)?;
    let (mut front, back) = futures::try_join!(remote.get(0, front), remote.get(1001, back))?;
    front.join(back).expect("they are neighbours");
    assert_pattern(&front, LARGE, 0);
    close(worlds).await
}

async fn a_put_goes_on_without_being_polled(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u8>(&worlds, LARGE).await?;
    let put = remote.put_notify(0, patterned(&worlds[0], LARGE, 1)?, 0);
    worlds[1].notified(0).await?;
    assert_pattern(&region.revoke().await?, LARGE, 1);
    put.await?;
    close(worlds).await
}

async fn a_third_rank_sees_a_put_that_has_resolved(worlds: Vec<World>) -> Result<()> {
    let (region, writer) = share_zeros::<u8>(&worlds, LARGE).await?;
    let reader = worlds[1].peer(2)?.attach(region.token()).await?;
    for (salt, len) in KINDS.repeat(4).into_iter().enumerate() {
        writer.put(0, patterned(&worlds[0], len, salt)?).await?;
        worlds[0].peer(1)?.send_value(0, salt).await?;
        let told = worlds[1].peer(0)?.recv_value(0).await?;
        assert_pattern(&reader.get_vec(0, len).await?, len, told);
    }
    close(worlds).await
}
