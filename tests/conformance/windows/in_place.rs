//! Window memory in place: as a source, beside its halos, and as a neighbour's slice.

use futures::future::try_join_all;
use rma_async::window::{Fence, NoEpochs, Pscw, Window};
use rma_async::{Condition, Signal};

use super::parts;
use crate::support::*;

promises! {
    a_part_is_the_source_of_puts_with_any_layouts([1, 2, 3, 5, 8]);
    the_interior_is_a_slice_while_the_halos_are_exposed([1, 2, 3, 5, 8]);
    an_origin_reaches_only_what_was_posted([2]);
    a_neighbour_is_a_slice_if_it_is_mapped_and_read_only([1, 2, 3, 5, 8]);
    a_neighbours_slice_outlasts_its_owners_failure([2]);
}

const SIDE: usize = 70;

fn ring(world: &World) -> [usize; 2] {
    [world.size() - 1, 1].map(|step| (world.rank() + step) % world.size())
}

fn number(window: &mut [usize], rank: usize) {
    window.iter_mut().zip(rank << 20..).for_each(|(element, number)| *element = number);
}

async fn a_part_is_the_source_of_puts_with_any_layouts(worlds: Vec<World>) -> Result<()> {
    let column = Layout::strided(1, &[(SIDE - 1, SIDE)])?;
    let ranks = worlds.iter().map(async |world| {
        let ([before, after], last_row) = (ring(world), SIDE * (SIDE - 1));
        let mut window = Window::<usize, Fence>::allocate(world, SIDE * SIDE).await?;
        let inbox = Window::<usize, NoEpochs>::allocate(world, 2 * SIDE).await?;
        number(&mut window, world.rank());
        let epoch = window.fence().await?;
        let (theirs, their_inbox, part) =
            (epoch.target(after).await?, inbox.target(after).await?, epoch.part());
        drop(theirs.select(&column).select_local(&column).put_part(0, part.slice(5..)?));
        drop(theirs.put_part(last_row, part.slice(1..SIDE)?));
        drop(their_inbox.select_local(&column).put_slice(SIDE, &vec![7; SIDE * SIDE]));
        their_inbox.select_local(&column).put_part_signal(
            1,
            part.slice(6..)?,
            Signal::store(&their_inbox, 0, 1),
        )?;
        fails(theirs.put_part(1, part).await, ErrorKind::OutOfBounds);
        fails(part.slice(..=SIDE * SIDE), ErrorKind::OutOfBounds);
        fails(part.read(SIDE * SIDE, &mut [0]), ErrorKind::OutOfBounds);
        world
            .peer(before)?
            .wait_until(&inbox.target(world.rank()).await?, 0, Condition::Equal(1))
            .await?;
        let (window, mut signalled) = (epoch.end().await?, [0; SIDE - 1]);
        inbox.part().read(1, &mut signalled)?;
        for (row, signalled) in signalled.into_iter().enumerate() {
            let first = (before << 20) + row * SIDE;
            assert_eq!((window[row * SIDE], signalled), (first + 5, first + 6));
            assert_eq!(window[last_row + row], (before << 20) + 1 + row);
        }
        // The two sides of a put to this rank itself may overlap.
        let (expected, epoch) = (window[..SIDE * SIDE - 1].to_vec(), window.fence().await?);
        drop(epoch.target(world.rank()).await?.put_part(1, epoch.part().slice(..SIDE * SIDE - 1)?));
        assert!(epoch.end().await?[1..] == expected);
        world.barrier().await?;
        assert_eq!(inbox.free().await?[SIDE..][..SIDE - 1], [7; SIDE - 1]);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn the_interior_is_a_slice_while_the_halos_are_exposed(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let (neighbours @ [before, after], rank) = (ring(world), world.rank());
        let mut window = Window::<usize, Pscw>::allocate(world, 2 + 4 + rank + 3).await?;
        for step in 0..3 {
            let mut interior = window.post_halos(neighbours, 2..6 + rank).await?;
            interior.fill(10 * step + rank);
            let access = interior.start(neighbours).await?;
            let ([_, behind], [ahead, _]) =
                (access.halos(before).await?, access.halos(after).await?);
            assert_eq!((ahead.len(), behind.len(), interior.len()), (2, 3, 4 + rank));
            drop((behind.put_slice(0, &interior[..3]), ahead.put_slice(0, &interior[..2])));
            let completing = access.complete();
            interior.fill(99);
            completing.await?;
            window = interior.wait().await?;
            let expected =
                [vec![10 * step + before; 2], vec![99; 4 + rank], vec![10 * step + after; 3]];
            assert_eq!(*window, expected.concat());
        }
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn an_origin_reaches_only_what_was_posted(worlds: Vec<World>) -> Result<()> {
    let [origin, target] = parts::<2, Pscw>(&worlds, 6).await?;
    let refused = target.post_halos([0], 1..7).await.unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::OutOfBounds);
    let exposure =
        refused.into_buffer().expect("the window comes back").post_halos([0], 1..5).await?;
    let access = origin.start([1]).await?;
    blames(access.target(1).await, ErrorKind::Mismatch, 1);
    blames(access.neighbour(1).await, ErrorKind::Mismatch, 1);
    let [before, _] = access.halos(1).await?;
    fails(before.put_slice(0, &[1, 1]).await, ErrorKind::OutOfBounds);
    drop(before);
    access.complete().await?;
    let exposure = exposure.wait().await?.post([0]).await?;
    let access = origin.start([1]).await?;
    blames(access.halos(1).await, ErrorKind::Mismatch, 1);
    assert!(access.neighbour(1).await?.is_none());
    access.target(1).await?.put_value(3, 1).await?;
    access.complete().await?;
    assert_eq!(*exposure.wait().await?, [0, 0, 0, 1, 0, 0]);
    close(worlds).await
}

async fn a_neighbour_is_a_slice_if_it_is_mapped_and_read_only(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let mut window = Window::<usize, Fence>::allocate(world, 3 * world.rank()).await?;
        for step in 0..2 {
            window.fill(step + world.rank());
            let (address, epoch) = (window.as_ptr(), window.fence_read_only().await?);
            for rank in 0..world.size() {
                let slice = epoch.neighbour(rank).await?;
                let is_near = rank == world.rank()
                    || world.peer(rank)?.transport_name().as_deref() == Some("shm");
                assert!(slice.is_some() || !is_near);
                assert!(slice.is_none_or(|slice| *slice == vec![step + rank; 3 * rank]));
            }
            fails(epoch.neighbour(world.size()).await, ErrorKind::OutOfBounds);
            window = epoch.end().await?;
            assert_eq!(window.as_ptr(), address);
        }
        let address = window.as_ptr();
        assert_eq!(window.free().await?.as_ptr(), address);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn a_neighbours_slice_outlasts_its_owners_failure(worlds: Vec<World>) -> Result<()> {
    let [borrower, mut owner] = parts::<2, Fence>(&worlds, MIB / 8).await?;
    owner.fill(7);
    let (borrower, owner) =
        futures::try_join!(borrower.fence_read_only(), owner.fence_read_only())?;
    let slice = borrower.neighbour(1).await?;
    worlds[1].peer(0)?.disconnect();
    let mut buffer = owner.end().await.unwrap_err().into_buffer().expect("it comes back");
    assert!(buffer.iter().all(|&element| element == 7));
    buffer.fill(8);
    drop(buffer);
    worlds[1].buf::<u64>(MIB / 8)?.fill(9);
    assert!(slice.is_none_or(|slice| slice.iter().all(|&element| element == 7)));
    Ok(())
}
