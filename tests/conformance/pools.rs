//! Pools of the program's own memory, and their sets of pages.

use std::sync::Arc;

use rma_async::{Endpoint, Pages, Pool};

use crate::data::{fill_pages, read_pages};
use crate::support::*;

promises! {
    pages_move_between_pools_in_place([1, 2], |b| b.heap_limit(2 * MIB));
    pages_move_to_and_from_the_heap([1, 2]);
    pages_are_sent_and_received([1, 2], |b| b.heap_limit(MIB));
    layouts_accumulates_atomics_and_batches_reach_exposed_pages([1, 2]);
    collectives_work_on_pages([3]);
    frozen_pages_are_shared_and_read_only([2]);
    many_sets_are_in_flight_while_the_rest_is_written([2]);
    a_set_of_many_runs_is_one_region([2]);
    sets_of_unequal_size_move_nothing([1, 2]);
    dropped_futures_and_regions_return_their_pages([1, 2]);
    an_owner_may_use_the_endpoint_as_it_is_dropped([2]);
}

/// Far apart, in no order, and with two neighbours.
const OURS: [usize; 6] = [9, 2, 3, 15, 0, 7];
const THEIRS: [usize; 6] = [1, 14, 4, 8, 9, 6];
/// One for each way that pages travel. None is a power of two.
const PAGE_LENS: [usize; 4] = [3, 700, 5001, 200_001];

fn pool(world: &World, page_len: usize) -> Result<Pool<u8>> {
    Ok(world.endpoint().pool(vec![0; 16 * page_len], page_len)?)
}

fn filled(pool: &Pool<u8>, numbers: [usize; 6], salt: usize) -> Result<Pages<u8>> {
    let mut pages = pool.take(numbers)?;
    fill_pages(&mut pages, salt);
    Ok(pages)
}

fn addresses<T: rma_async::Pod>(pages: &Pages<T>) -> Vec<*const T> {
    pages.iter().map(<[T]>::as_ptr).collect()
}

#[track_caller]
fn assert_holds(pages: &Pages<u8>, salt: usize) {
    assert_pattern(&read_pages(pages.iter()), pages.len() * pages.page_len(), salt);
}

#[track_caller]
fn assert_rest_is_zero(pool: &Pool<u8>) {
    assert!(pool.try_alloc(pool.free()).unwrap().iter().all(is_zero));
}

async fn pages_move_between_pools_in_place(worlds: Vec<World>) -> Result<()> {
    for page_len in PAGE_LENS {
        let (ours, theirs) = (pool(&worlds[0], page_len)?, pool(last(&worlds), page_len)?);
        let (near, far) = (ours.take(OURS)?, filled(&theirs, THEIRS, 1)?);
        let places = [&near, &far].map(addresses);
        let (region, remote) = share(&worlds, far).await?;
        assert_eq!(remote.len(), 6 * page_len);
        fails(remote.get_value(6 * page_len).await, ErrorKind::OutOfBounds);

        let mut near = remote.get(0, near).await?;
        assert_holds(&near, 1);
        fill_pages(&mut near, 2);
        let near = remote.put_notify(0, near, 7).await?;
        ends(&worlds)?.1.notified(7).await?;
        assert_pattern(&region.get_vec(0, 6 * page_len).await?, 6 * page_len, 2);

        let far = region.revoke().await?;
        assert_holds(&far, 2);
        assert_eq!(([&near, &far].map(addresses), far.numbers()), (places, &THEIRS[..]));
        [ours, theirs].iter().for_each(assert_rest_is_zero);
        fails(remote.put(0, near).await, ErrorKind::Revoked);
    }
    close(worlds).await
}

async fn pages_move_to_and_from_the_heap(worlds: Vec<World>) -> Result<()> {
    for page_len in PAGE_LENS {
        let (ours, len) = (pool(&worlds[0], page_len)?, 6 * page_len);
        let (_region, heap) = share_zeros::<u8>(&worlds, len + 1).await?;
        let mut near = heap.put(1, filled(&ours, OURS, 1)?).await?;
        assert_pattern(&heap.get_vec(1, len).await?, len, 1);
        fill_pages(&mut near, 2);
        let near = heap.get(1, near).await?;
        assert_holds(&near, 1);
        assert_rest_is_zero(&ours);

        let (region, remote) = share(&worlds, pool(last(&worlds), page_len)?.take(THEIRS)?).await?;
        remote.put(1, patterned(&worlds[0], len - 1, 4)?).await?;
        assert_pattern(&read_pages(region.revoke().await?.iter())[1..], len - 1, 4);
    }
    close(worlds).await
}

async fn pages_are_sent_and_received(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    for (page_len, is_early) in PAGE_LENS.into_iter().flat_map(|len| [(len, true), (len, false)]) {
        let (ours, theirs) = (pool(&worlds[0], page_len)?, pool(last(&worlds), page_len)?);
        let send = to.send(1, filled(&ours, OURS, 1)?);
        if is_early {
            barrier(&worlds).await?;
        }
        let receive = from.recv_into(1, theirs.take(THEIRS.into_iter().chain([2]))?);
        let (sent, received) = futures::join!(send, receive);
        let received = received?;
        assert_eq!(received.len(), 6 * page_len);
        let mut received = received.into_buffer();
        drop(received.split_off(6)?);
        [&sent?, &received].into_iter().for_each(|pages| assert_holds(pages, 1));
        assert_rest_is_zero(&theirs);
    }
    close(worlds).await
}

async fn layouts_accumulates_atomics_and_batches_reach_exposed_pages(
    worlds: Vec<World>,
) -> Result<()> {
    for page_len in [3, 3001] {
        let len = 6 * page_len;
        let take = |world: &World, numbers| -> Result<Pages<u64>> {
            world.endpoint().pool(vec![0u64; 16 * page_len], page_len)?.take(numbers)
        };
        let (region, remote) = share(&worlds, take(last(&worlds), THEIRS)?).await?;
        let mut near = take(&worlds[0], OURS)?;
        near.iter_mut().flatten().zip(0..).for_each(|(word, value)| *word = value);
        let near = remote.accumulate(0, near, Reduction::SUM).await?;
        let mut model: Vec<u64> = (0..len as u64).collect();

        // Each block of both layouts spans the end of a page.
        let [far_blocks, near_blocks] = [1, 3 * page_len + 2]
            .map(|start| Layout::elements(start..start + 2 * page_len).unwrap());
        let near = remote.select(&far_blocks).select_local(&near_blocks).put(0, near).await?;
        model.copy_within(3 * page_len + 2..5 * page_len + 2, 1);

        assert_eq!(remote.fetch_add(len - 1, 5).await?, model[len - 1]);
        assert_eq!(region.fetch_add(len - 1, 5).await?, model[len - 1] + 5);
        model[len - 1] += 10;
        let mut batch = ends(&worlds)?.0.batch();
        batch.put(&remote, page_len - 1, &[77, 88])?;
        batch.finish().await?;
        model[page_len - 1..][..2].copy_from_slice(&[77, 88]);

        let old = remote.get_accumulate(0, near, Reduction::SUM).await?;
        assert!(old.iter().flatten().eq(&model));
        let sums = model.iter().zip(0..).map(|(old, added)| old + added);
        assert!(region.revoke().await?.iter().flatten().copied().eq(sums));
    }
    close(worlds).await
}

async fn collectives_work_on_pages(worlds: Vec<World>) -> Result<()> {
    for page_len in [1, 9001] {
        let part = async |world: &World| {
            let pool = world.endpoint().pool(vec![0u64; 16 * page_len], page_len)?;
            let (mut pages, rank) = (pool.take(OURS)?, world.rank() as u64);
            let places = addresses(&pages);
            pages.iter_mut().zip(0..).for_each(|(page, index)| page.fill(10 * rank + index));
            let is = |pages: &Pages<u64>, values: [u64; 6]| {
                pages.iter().zip(values).all(|(page, value)| page.iter().all(|&it| it == value))
            };
            let pages = world.alltoall(pages).await?;
            assert!(is(&pages, [0, 1, 10, 11, 20, 21].map(|value| value + 2 * rank)));
            let pages = world.allreduce(pages, Reduction::SUM).await?;
            let mut pages = world.broadcast(0, pages).await?;
            assert!(is(&pages, [6, 9, 36, 39, 66, 69]));
            pages.iter_mut().zip(0..).for_each(|(page, index)| page.fill(rank + index));
            let pages = world.broadcast(2, pages).await?;
            assert!(is(&pages, [2, 3, 4, 5, 6, 7]) && addresses(&pages) == places);
            drop(pages);
            assert_eq!(pool.free(), 16);
            Ok::<_, Error>(())
        };
        futures::future::try_join_all(worlds.iter().map(part)).await?;
    }
    close(worlds).await
}

async fn frozen_pages_are_shared_and_read_only(worlds: Vec<World>) -> Result<()> {
    let (theirs, len, (to, from)) = (pool(last(&worlds), 5001)?, 6 * 5001, ends(&worlds)?);
    let frozen = filled(&theirs, THEIRS, 1)?.freeze();
    let (region, remote) = share(&worlds, frozen.clone()).await?;
    let (sent, received) = futures::join!(from.send(1, frozen.clone()), to.recv::<u8>(1));
    assert_pattern(&received?, len, 1);
    assert_pattern(&remote.get_vec(0, len).await?, len, 1);
    assert_pattern(&read_pages(frozen.iter()), len, 1);
    fails(remote.put_value(0, 0).await, ErrorKind::ReadOnly);

    let frozen = frozen.thaw().unwrap_err();
    drop((sent?, region.revoke().await?));
    assert_eq!(theirs.free(), 10);
    frozen.thaw().unwrap()[5].fill(0);
    assert_eq!(theirs.free(), 16);
    close(worlds).await
}

async fn many_sets_are_in_flight_while_the_rest_is_written(worlds: Vec<World>) -> Result<()> {
    let (ours, theirs) = (pool(&worlds[0], 30_001)?, pool(last(&worlds), 30_001)?);
    let mut requests = Vec::new();
    for salt in 0..5 {
        let (region, remote) = share(&worlds, theirs.take([salt + 10, salt, salt + 5])?).await?;
        let mut pages = ours.take([salt, salt + 5, salt + 10])?;
        fill_pages(&mut pages, salt);
        requests.push((region, remote.put(0, pages)));
    }
    let mut rest = [ours.take([15])?, theirs.take([15])?];
    rest.iter_mut().for_each(|pages| fill_pages(pages, 9));
    for (salt, (region, put)) in requests.into_iter().enumerate().rev() {
        assert_holds(&put.await?, salt);
        assert_holds(&region.revoke().await?, salt);
    }
    rest.iter().for_each(|pages| assert_holds(pages, 9));
    close(worlds).await
}

/// Its table takes several frames, and its chunks more buffers than a system call takes.
async fn a_set_of_many_runs_is_one_region(worlds: Vec<World>) -> Result<()> {
    for (pages, page_len) in [(2500, 1100), (30_000, 16)] {
        let take = |world: &World| -> Result<Pages<u8>> {
            world.endpoint().pool(vec![0; pages * page_len], page_len)?.take((0..pages).rev())
        };
        let mut near = take(&worlds[0])?;
        fill_pages(&mut near, 1);
        let (region, remote) = share(&worlds, take(last(&worlds))?).await?;
        remote.put(0, near).await?;
        assert_holds(&remote.get(0, take(&worlds[0])?).await?, 1);
        assert_holds(&region.revoke().await?, 1);
    }
    close(worlds).await
}

async fn sets_of_unequal_size_move_nothing(worlds: Vec<World>) -> Result<()> {
    let (ours, theirs) = (pool(&worlds[0], 100)?, pool(last(&worlds), 100)?);
    for count in [5, 7] {
        let (region, remote) = share(&worlds, theirs.try_alloc(count)?).await?;
        let failed = remote.put(0, filled(&ours, OURS, 1)?).await.unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Mismatch);
        assert!(
            failed.to_string().contains(&format!("600 elements, and the remote one {count}00"))
        );
        let failed = remote.get(0, failed.into_buffer().unwrap()).await.unwrap_err();
        assert_holds(&failed.into_buffer().unwrap(), 1);
        assert!(region.revoke().await?.iter().all(is_zero));
    }
    let (region, remote) = share(&worlds, theirs.try_alloc(7)?).await?;
    remote.slice(100..)?.put(0, filled(&ours, OURS, 1)?).await?;
    assert_holds(&region.revoke().await?.split_off(1)?, 1);
    assert_eq!([ours.free(), theirs.free()], [16; 2]);
    close(worlds).await
}

async fn dropped_futures_and_regions_return_their_pages(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    for (page_len, steps) in PAGE_LENS.into_iter().flat_map(|len| [(len, 0), (len, 3), (len, 99)]) {
        let (ours, theirs) = (pool(&worlds[0], page_len)?, pool(last(&worlds), page_len)?);
        let (region, remote) = share(&worlds, theirs.take(THEIRS)?).await?;
        drop(remote.put(0, filled(&ours, OURS, 1)?));
        remote.flush().await?;
        drop(region);
        until(&worlds, || ours.free() + theirs.free() == 32).await;

        // The pages come back though nobody has received the message, and the message is not lost.
        let receive = from.recv_into(1, theirs.take(THEIRS)?);
        drop(to.send(1, filled(&ours, OURS, 2)?));
        for _ in 0..steps {
            step(&worlds).await;
        }
        drop(receive);
        until(&worlds, || theirs.free() == 16).await;
        assert_pattern(&from.recv::<u8>(1).await?, 6 * page_len, 2);
        until(&worlds, || ours.free() == 16).await;
    }
    close(worlds).await
}

async fn an_owner_may_use_the_endpoint_as_it_is_dropped(worlds: Vec<World>) -> Result<()> {
    struct Curious(Vec<u8>, Endpoint, #[expect(dead_code)] Arc<()>);
    impl AsMut<[u8]> for Curious {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Curious {
        fn drop(&mut self) {
            self.1.pending();
        }
    }
    let (alive, (to, from)) = (Arc::new(()), ends(&worlds)?);
    let pages = |world: &World| -> Result<Pages<u8>> {
        let owner = Curious(vec![1; 16 * 50_000], world.endpoint().clone(), alive.clone());
        world.endpoint().pool(owner, 50_000).map_err(Error::from)?.take(OURS)
    };
    let (region, remote) = share(&worlds, pages(last(&worlds))?).await?;
    drop((remote.put(0, pages(&worlds[0])?), remote.get(0, pages(&worlds[0])?)));
    remote.flush().await?;
    drop((region, to.send(1, pages(&worlds[0])?)));
    let mut receive = from.recv_into(1, pages(last(&worlds))?);
    if poll_times(&mut receive, 2).await.is_none() {
        drop(receive);
        from.recv::<u8>(1).await?;
    }
    until(&worlds, || Arc::strong_count(&alive) == 1).await;
    close(worlds).await
}

#[test]
fn a_bad_page_is_named_and_leaves_the_pool_as_it_was() -> Result<()> {
    let pool = Endpoint::new()?.pool(vec![0u8; 160], 10)?;
    let held = pool.take([5])?;
    for (numbers, kind, words) in [
        ([1, 16, 2], ErrorKind::OutOfBounds, "no page 16 in a pool of 16"),
        ([1, 2, 1], ErrorKind::InvalidInput, "page 1 is named twice"),
        ([1, 2, 5], ErrorKind::InvalidInput, "page 5 is already taken"),
    ] {
        assert!(fails(pool.take(numbers), kind).to_string().contains(words));
    }
    fails(pool.take(std::iter::repeat(1)), ErrorKind::InvalidInput);
    assert!(
        fails(pool.try_alloc(16), ErrorKind::OutOfMemory).to_string().contains("15 of the pool")
    );
    let mut all = pool.try_alloc(15)?;
    all.join(held).unwrap();
    fails(all.split_off(17), ErrorKind::OutOfBounds);
    let other = Endpoint::new()?.pool(vec![0u8; 10], 10)?;
    assert_eq!(all.join(other.take([0])?).unwrap_err().numbers(), [0]);
    drop(all.split_off(4)?);
    assert_eq!((pool.free(), all.numbers()), (12, &[0, 1, 2, 3][..]));
    Ok(())
}

#[test]
fn alloc_waits_in_turn_for_pages_to_return() {
    crate::harness::watch("one pool".into(), async || {
        let pool = Endpoint::new()?.pool(vec![0u8; 40], 10)?;
        let (first, second) = (pool.alloc(2).await?, pool.alloc(1).await?);
        let (mut large, mut small) = (Box::pin(pool.alloc(4)), Box::pin(pool.alloc(1)));
        drop(first);
        assert_pending(&mut large).await;
        assert_pending(&mut small).await;
        fails(pool.alloc(5).await, ErrorKind::OutOfMemory);
        std::thread::spawn(move || drop(second));
        assert_eq!(large.await?.len(), 4);
        assert_eq!(small.await?.len(), 1);
        Ok(())
    });
}

#[test]
fn memory_that_is_not_whole_pages_is_given_back() -> Result<()> {
    for (len, page_len) in [(0, 1), (10, 0), (10, 3), (10, usize::MAX)] {
        let failed = Endpoint::new()?.pool(vec![7u32; len], page_len).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::InvalidInput);
        assert_eq!(failed.into_buffer(), Some(vec![7; len]));
    }
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn a_pool_from_a_pointer_keeps_its_owner_until_the_last_set_goes() -> Result<()> {
    let (endpoint, mut memory, owner) = (Endpoint::new()?, vec![0u32; 8], Arc::new(()));
    let start = memory.as_mut_ptr();
    for bad in [std::ptr::null_mut(), start.wrapping_byte_add(1)] {
        // SAFETY: such a pointer is refused.
        fails(unsafe { endpoint.pool_from_raw_parts(bad, 4, 4, ()) }, ErrorKind::InvalidInput);
    }
    // SAFETY: `memory` is not touched until `owner` has been dropped.
    let mut pages =
        unsafe { endpoint.pool_from_raw_parts(start, 8, 4, owner.clone()) }?.take([1])?;
    pages[0].fill(9);
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(pages);
    assert_eq!((Arc::strong_count(&owner), memory), (1, vec![0, 0, 0, 0, 9, 9, 9, 9]));
    Ok(())
}
