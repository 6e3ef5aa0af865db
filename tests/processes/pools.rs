//! The program's own memory, when a peer is stopped, cut off or not trusted.

use std::mem::forget;
use std::pin::pin;

use futures::{FutureExt, try_join};
use rma_async::{
    Endpoint, ErrorKind, Failed, Frozen, Operation, Pages, Peer, Pool, ProgressPlace, Region,
    Result, Transfer, World,
};

use crate::data::poll_times;
use crate::support::kernel::fork;
use crate::support::processes::{alone, alone_async};
use crate::support::{
    MIB, ON_FABRIC, assert_fails, assert_lost, attach_sent, cases, drive, other, pair, settles_at,
};

const PAGE: usize = MIB / 4;
/// Half of a pool is more than the sockets and the rings hold.
const PAGES: usize = 512;

fn pool(endpoint: &Endpoint, byte: u8) -> Pool<u8> {
    endpoint.pool(vec![byte; PAGES * PAGE], PAGE).unwrap()
}

fn every_other(pool: &Pool<u8>) -> Pages<u8> {
    pool.take((0..PAGES).step_by(2)).unwrap()
}

fn count(pages: &Pages<u8>, byte: u8) -> usize {
    let whole = vec![byte; PAGE];
    pages.iter().filter(|page| **page == whole).count()
}

/// Each rank moves only when it is driven, so one that is not driven is as good as stopped.
fn stoppable_pair() -> [World; 2] {
    pair(World::builder().progress_place(ProgressPlace::Manual))
}

fn take_turns(worlds: [&World; 2], turns: usize) {
    (0..turns).for_each(|_| worlds.iter().for_each(|world| _ = world.endpoint().progress()));
}

/// A transfer between pages of ones at the origin and pages of twos at the owner, which has just begun.
fn under_way(is_put: bool) -> ([World; 2], Region<Pages<u8>>, Transfer<Pages<u8>>) {
    let [origin, owner] = stoppable_pair();
    let region = owner.expose(every_other(&pool(owner.endpoint(), 2))).unwrap();
    let remote = drive(&owner, other(&origin).attach(region.token()));
    let pages = every_other(&pool(origin.endpoint(), 1));
    let transfer = if is_put { remote.put(0, pages) } else { remote.get(0, pages) };
    take_turns([&origin, &owner], 1);
    ([origin, owner], region, transfer)
}

/// Over RDMA the revoke waits for the origin instead.
fn a_revoke_needs_nothing_from_a_stopped_peer(is_put: bool) {
    alone(|| {
        let ([origin, owner], region, transfer) = under_way(is_put);
        let mut revoke = region.revoke();
        let at_once = (&mut revoke).now_or_never();
        assert_eq!(at_once.is_some(), !ON_FABRIC);
        let mut far = at_once.map_or_else(|| drive(&origin, revoke), Result::unwrap);
        far.iter_mut().for_each(|page| page.fill(3));
        let failed = drive(&owner, transfer.map(Ok::<_, ()>)).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Revoked);
        assert!(failed.into_buffer().unwrap().iter().all(|page| !page.contains(&3)));
        assert_eq!(count(&far, 3), PAGES / 2);
    });
}

cases! { a_revoke_needs_nothing_from_a_stopped_peer:
    no_byte_of_a_put_lands_in_revoked_pages(true);
    a_get_sees_nothing_of_pages_after_their_revoke(false);
}

fn a_cancel_spares_what_has_not_been_sent(is_put: bool) {
    alone(|| {
        let ([origin, owner], region, transfer) = under_way(is_put);
        let failed = drive(&owner, transfer.cancel().map(Ok::<_, ()>)).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Cancelled);
        let (near, far) = (failed.into_buffer().unwrap(), drive(&origin, region.revoke()));
        let moved = count(&near, 2) + count(&far, 1);
        assert!(moved < PAGES / 4, "{moved} pages have moved");
    });
}

cases! { a_cancel_spares_what_has_not_been_sent:
    a_cancelled_put_sends_no_more(true);
    a_cancelled_get_is_sent_no_more(false);
}

/// Over RDMA the pages return when the provider has ended what it was given.
fn a_stopped_peer_keeps_no_page_of_a_dropped_handler(is_put: bool) {
    alone(|| {
        let [origin, owner] = stoppable_pair();
        let (ours, theirs) = (pool(origin.endpoint(), 1), pool(owner.endpoint(), 2));
        let region = owner.expose(every_other(&theirs)).unwrap();
        let (remote, pages) =
            (drive(&owner, other(&origin).attach(region.token())), every_other(&ours));
        let transfer = if is_put { remote.put(0, pages) } else { remote.get(0, pages) };
        take_turns([&origin, &owner], 1);
        drop(transfer.cancel_on_drop());
        assert_eq!(ours.free() == PAGES, !ON_FABRIC);
        while ours.free() < PAGES {
            take_turns([&origin, &owner], 1);
        }
        let mut reused = ours.try_alloc(PAGES).unwrap();
        reused.iter_mut().for_each(|page| page.fill(3));

        drive(&owner, remote.flush());
        let far = drive(&origin, region.revoke());
        assert!(count(&reused, 3) == PAGES && far.iter().all(|page| !page.contains(&3)));
        drop(reused);

        // Nor is the error of one that has failed already left for a flush.
        drop(remote.put(0, far).cancel_on_drop());
        drive(&owner, remote.flush());
    });
}

cases! { a_stopped_peer_keeps_no_page_of_a_dropped_handler:
    a_put_that_is_cancelled_on_drop_frees_its_pages(true);
    a_get_that_is_cancelled_on_drop_frees_its_pages(false);
}

type Filling<T> = Operation<T, Failed<Pages<u8>>>;

/// Rank 1 `joins` what rank 0 `starts`, and then stops. Over RDMA it has to answer.
fn a_recall_needs_nothing_from_a_stopped_peer<T>(
    starts: fn(&World, Pages<u8>) -> Filling<T>,
    joins: fn(&World, Pages<u8>),
) {
    alone(|| {
        let [here, there] = stoppable_pair();
        let ours = pool(here.endpoint(), 1);
        let operation = starts(&here, every_other(&ours));
        joins(&there, every_other(&pool(there.endpoint(), 2)));
        take_turns([&here, &there], 3);
        let mut recall = operation.recall();
        let at_once = (&mut recall).now_or_never();
        assert!(at_once.is_some() || ON_FABRIC);
        at_once.map_or_else(|| drive(&there, recall), Result::unwrap);
        assert_eq!(ours.free(), PAGES);
    });
}

fn broadcast<const ROOT: usize>(world: &World, pages: Pages<u8>) -> Transfer<Pages<u8>> {
    world.broadcast(ROOT, pages)
}

cases! { a_recall_needs_nothing_from_a_stopped_peer:
    a_recalled_send_frees_its_pages(|world, pages| other(world).send(0, pages), |world, pages| forget(world.recv_into(0, pages)));
    a_recalled_receive_frees_its_pages(|world, pages| world.recv_into(0, pages), |world, pages| drop(other(world).send(0, pages)));
    a_recalled_root_frees_its_pages(broadcast::<0>, |world, pages| drop(broadcast::<0>(world, pages)));
    a_recalled_leaf_frees_its_pages(broadcast::<1>, |world, pages| drop(broadcast::<1>(world, pages)));
}

#[test]
fn a_recalled_send_from_the_heap_waits_for_no_peer() {
    alone(|| {
        let [here, there] = stoppable_pair();
        let send = other(&here).send(0, here.buf::<u8>(MIB).unwrap());
        take_turns([&here, &there], 3);
        send.recall().now_or_never().unwrap().unwrap();
    });
}

#[test]
fn the_pages_of_a_lost_peer_come_back_unless_it_has_rdma() {
    alone(|| {
        let [origin, owner] = stoppable_pair();
        let (ours, theirs) = (pool(origin.endpoint(), 1), pool(owner.endpoint(), 2));
        let region = owner.expose(every_other(&theirs)).unwrap();
        let remote = drive(&owner, other(&origin).attach(region.token()));
        let put = remote.put(0, every_other(&ours));
        let mut everything = pin!(theirs.alloc(PAGES));
        assert!(futures::executor::block_on(poll_times(&mut everything, 1)).is_none());

        other(&owner).disconnect();
        let revoked = drive(&origin, region.revoke().map(Ok::<_, ()>)).map(drop);
        let everything = drive(&origin, everything.map(Ok::<_, ()>)).map(drop);
        if ON_FABRIC {
            assert_fails(
                revoked.clone(),
                ErrorKind::PeerLost,
                "256 pages by RDMA, so that memory is quarantined",
            );
            assert_lost(revoked, 0);
            assert_fails(everything, ErrorKind::OutOfMemory, "256 are quarantined");
            assert_fails(theirs.take([0]), ErrorKind::InvalidInput, "page 0 is already taken");
        } else {
            revoked.and(everything).unwrap();
        }
        let quarantined = if ON_FABRIC { PAGES / 2 } else { 0 };
        assert_eq!((theirs.quarantined(), theirs.free()), (quarantined, PAGES - quarantined));

        let failed = drive(&owner, put.map(Ok::<_, ()>)).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::PeerLost);
        let is_held = failed.to_string().contains("quarantined");
        assert_eq!(failed.into_buffer().is_none(), is_held);
        assert!(ON_FABRIC || !is_held);
        assert_eq!(ours.free() + ours.quarantined(), PAGES);
    });
}

#[test]
fn a_transfer_within_one_rank_lets_go_of_the_engine_before_it_ends() {
    alone(|| {
        let [world, _] = stoppable_pair();
        let (ours, theirs) = (pool(world.endpoint(), 1), pool(world.endpoint(), 2));
        let region = world.expose(every_other(&theirs)).unwrap();
        let put = region.put(0, every_other(&ours));
        assert_eq!(world.endpoint().pending().len(), 1);
        drive(&world, put);
        assert_eq!(count(&drive(&world, region.revoke()), 1), PAGES / 2);
    });
}

#[test]
fn a_message_that_both_ends_abort_leaves_nothing_behind() {
    alone(|| {
        let [sender, receiver] = stoppable_pair();
        let (ours, theirs) = (pool(sender.endpoint(), 1), pool(receiver.endpoint(), 2));
        let (to, from) = (other(&sender), other(&receiver));
        let (send, receive) =
            (to.send(1, every_other(&ours)), from.recv_into(1, every_other(&theirs)));
        while receiver.endpoint().pending()[0].waits_for() != "its data" {
            take_turns([&sender, &receiver], 1);
        }
        drop(receive);
        let failed = drive(&receiver, send.cancel().map(Ok::<_, ()>)).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Cancelled);
        drop(to.send_value(1, 7u8));
        assert_eq!(drive(&sender, from.recv_value::<u8>(1)), 7);
        assert_eq!((theirs.free(), receiver.endpoint().stats().heap_used()), (PAGES, 0));
    });
}

#[test]
fn a_receive_that_moves_up_after_a_loss_has_its_own_pages_or_fails() {
    alone(|| {
        let [sender, receiver] = stoppable_pair();
        let (ours, theirs) = (pool(sender.endpoint(), 1), pool(receiver.endpoint(), 2));
        let (to, from) = (other(&sender), other(&receiver));
        let (first, second) = (from.recv::<u8>(1), from.recv_into(1, every_other(&theirs)));
        let _sends = (to.send_value(1, 7u8), to.send(1, every_other(&ours)));
        while receiver.endpoint().pending().iter().all(|it| it.waits_for() != "its data") {
            take_turns([&sender, &receiver], 1);
        }
        from.disconnect();
        drop(first);
        match drive(&sender, second.map(Ok::<_, ()>)) {
            Ok(message) => assert_eq!(message.into_buffer().len(), PAGES / 2),
            failed if ON_FABRIC => assert_lost(failed, 0),
            Err(failed) => panic!("{failed}"),
        }
    });
}

/// The client's handle to the server, and the server's to the client.
async fn connected() -> Result<(Peer, Peer)> {
    let (client, listener) = (Endpoint::new()?, Endpoint::new()?.listen("127.0.0.1:0")?);
    try_join!(client.connect(listener.address()), listener.accept())
}

#[test]
fn exposing_and_revoking_cost_the_same_for_any_number_of_pages() {
    alone_async(async {
        let (server, client) = connected().await?;
        let (pool, mut costs) = (client.endpoint().pool(vec![0u8; 2048], 1)?, Vec::new());
        for count in [2, 1024] {
            let sent = || client.bytes().unwrap().sent();
            let (before, region) =
                (sent(), client.endpoint().expose(pool.take((0..count).rev())?)?);
            client.send_value(1, region.grant(&client)?).await?;
            assert_eq!(attach_sent::<u8>(&server, 1).await?.len(), count);
            region.revoke().await?;
            costs.push(sent() - before);
        }
        assert!(costs[1] <= costs[0], "{costs:?}");
        Ok(())
    });
}

fn only_a_trusted_connection_gets_keys(is_trusted: bool) {
    alone_async(async {
        let (server, client) = connected().await?;
        let endpoint = client.endpoint();
        if is_trusted {
            client.trust();
        }
        let (pool, registrations) = (pool(&endpoint, 2), || endpoint.resources().registrations());
        let (before, keys) = (registrations(), usize::from(is_trusted && ON_FABRIC));
        let file = endpoint.expose(Frozen::from(vec![4u8; PAGE]))?;
        assert!(server.attach(file.token()).await?.get_vec(0, PAGE).await? == vec![4; PAGE]);
        for number in 1..20 {
            let region = endpoint.expose(pool.take([number, 0])?)?;
            server.attach(region.token()).await?.put_slice(0, &vec![1; 2 * PAGE]).await?;
            assert_eq!(registrations(), before + 2 * keys);
            assert_eq!(count(&region.revoke().await?, 1), 2);
        }
        drop((pool, file.revoke().await?));
        settles_at(before, registrations);

        // A box stays within reach of the key to its lease, so the program gets a copy.
        let gift = server.alloc::<u8>(MIB).await?;
        gift.put_value(MIB - 1, 7).await?;
        let (used, _delivery) = (endpoint.stats().heap_used(), gift.deliver(1));
        let received = client.recv::<u8>(1).await?;
        let is_copy = endpoint.stats().heap_used() >= used + MIB;
        assert_eq!((received[MIB - 1], is_copy), (7, ON_FABRIC && !is_trusted));
        Ok(())
    });
}

cases! { only_a_trusted_connection_gets_keys:
    a_connection_gets_no_key_to_the_programs_memory(false);
    a_pool_is_registered_once_for_a_trusted_connection(true);
}

#[test]
fn a_child_of_fork_uses_and_drops_a_pool_without_harm_to_its_parent() {
    alone_async(async {
        let [origin, owner] = pair(World::builder());
        let mut pool = Some(owner.endpoint().pool(vec![0u8; 4 * PAGE], PAGE)?);
        for byte in 1..3 {
            let region = owner.expose(pool.as_ref().unwrap().take([2, 0])?)?;
            other(&origin)
                .attach(region.token())
                .await?
                .put_slice(0, &vec![byte; 2 * PAGE])
                .await?;
            let mut pages = Some(region.revoke().await?);
            fork(|| {
                pages = None;
                pool.take().unwrap().take([0, 1]).unwrap()[0].fill(9);
            })
            .succeeds();
            assert_eq!(count(&pages.unwrap(), byte), 2);
        }
        Ok(())
    });
}
