//! After warming up, a small operation makes no allocation and no system call.

use futures::executor::block_on;
use rma_async::{Batch, Buf, Layout, Peer, ProgressPlace, Reduction, RemoteBox, Result, World};

use crate::allocator::allocations;
use crate::support::processes::{Processes, alone};
use crate::support::seccomp::first_system_call;
use crate::support::{cases, other, pair};

/// Enough to wrap the rings and to spend every kind of credit several times.
const ROUNDS: usize = 20_000;

struct Rig {
    to_one: Peer,
    to_zero: Peer,
    theirs: RemoteBox<u64>,
    tile: Option<Buf<u64>>,
    pair: Option<[Buf<u64>; 2]>,
    batch: Option<Batch>,
    layout: Layout<u64>,
}

impl Rig {
    fn new(place: ProgressPlace) -> Self {
        let [zero, one] = pair(World::builder().progress_place(place));
        let (to_one, to_zero) = (other(&zero), other(&one));
        let mut alloc = to_one.alloc(64);
        let theirs = loop {
            one.endpoint().progress();
            if let Some(theirs) = futures::FutureExt::now_or_never(&mut alloc) {
                break theirs.unwrap();
            }
        };
        let (batch, layout) = (Some(to_one.batch()), Layout::strided(2, &[(4, 5)]).unwrap());
        let tile = || zero.buf(8).unwrap();
        let (tile, pair) = (Some(tile()), Some([tile(), tile()]));
        Self { to_one, to_zero, theirs, tile, pair, batch, layout }
    }

    fn tile(&mut self) -> Buf<u64> {
        self.tile.take().unwrap()
    }

    /// With no progress task, a sender sees its credit come back only when it receives.
    async fn both_ways(
        &mut self,
        pass: impl AsyncFn(&Peer, &Peer, Buf<u64>) -> Result<Buf<u64>>,
    ) -> Result<()> {
        let tile = self.tile();
        let tile = pass(&self.to_one, &self.to_zero, tile).await?;
        self.tile = Some(pass(&self.to_zero, &self.to_one, tile).await?);
        Ok(())
    }
}

fn costs_nothing(
    place: ProgressPlace,
    step: impl AsyncFn(&mut Rig) -> Result<()> + Send + 'static,
) {
    alone(|| {
        let mut rig = Rig::new(place);
        let mut step = move || block_on(step(&mut rig)).unwrap();
        (0..ROUNDS).for_each(|_| step());
        let before = allocations();
        (0..ROUNDS).for_each(|_| step());
        assert_eq!(allocations() - before, 0, "allocations");
        assert_eq!(first_system_call(ROUNDS, step), None);
    });
}

// Those that take the engine's lock have no progress thread: meeting it there, or ringing it
// awake, is a system call by design.
cases! { costs_nothing:
    a_put_costs_nothing(ProgressPlace::Thread, async |rig| {
        let tile = rig.tile();
        rig.tile = Some(rig.theirs.put(0, tile).await?);
        Ok(())
    });
    a_get_costs_nothing(ProgressPlace::Thread, async |rig| {
        let tile = rig.tile();
        rig.tile = Some(rig.theirs.get(0, tile).await?);
        Ok(())
    });
    atomics_cost_nothing(ProgressPlace::Thread, async |rig| {
        let old = rig.theirs.fetch_add(0, 1).await?;
        assert_eq!(rig.theirs.compare_exchange(0, old + 1, 7).await?, Ok(old + 1));
        assert_eq!(rig.theirs.load(0).await?, 7);
        rig.theirs.store(0, old + 1).await
    });
    the_copying_forms_cost_nothing(ProgressPlace::Thread, async |rig| {
        rig.theirs.put_slice(0, &[1, 2, 3]).await?;
        assert_eq!(rig.theirs.get_value(2).await?, 3);
        rig.theirs.put_value(2, 0).await
    });
    layouts_and_accumulates_cost_nothing(ProgressPlace::Thread, async |rig| {
        let tile = rig.tile();
        let tile = rig.theirs.select(&rig.layout).put(1, tile).await?;
        rig.tile = Some(rig.theirs.get_accumulate(0, tile, Reduction::SUM).await?);
        rig.theirs.accumulate_slice(0, &[1; 64], Reduction::XOR).await
    });
    a_reused_batch_costs_nothing(ProgressPlace::Thread, async |rig| {
        let mut batch = rig.batch.take().unwrap();
        batch.put(&rig.theirs, 1, &[1, 2])?;
        let ticket = batch.get_value(&rig.theirs, 0)?;
        let replies = batch.finish().await?;
        assert_eq!(replies.value(ticket)?, 0);
        rig.batch = Some(replies.into_batch());
        Ok(())
    });
    a_notified_put_and_its_wait_cost_nothing(ProgressPlace::Manual, async |rig| {
        let tile = rig.tile();
        rig.tile = Some(rig.theirs.put_notify(0, tile, 1).await?);
        rig.to_zero.notified(1).await.map(drop)
    });
    an_eager_send_to_a_posted_receive_costs_nothing(ProgressPlace::Manual, async |rig| {
        rig.both_ways(async |sender, receiver, tile| {
            let receive = receiver.recv_into(1, tile);
            sender.send_slice(1, &[5u64; 8]).await?;
            Ok(receive.await?.into_buffer())
        }).await
    });
    two_receives_of_equal_length_cost_nothing(ProgressPlace::Manual, async |rig| {
        for (sender, receiver) in [(&rig.to_one, &rig.to_zero), (&rig.to_zero, &rig.to_one)] {
            let receives = rig.pair.take().unwrap().map(|tile| receiver.recv_into(1, tile));
            sender.send_slice(1, &[5u64; 8]).await?;
            sender.send_slice(1, &[6u64; 8]).await?;
            // The first receive still holds its message when the second is filled.
            let [first, second] = receives;
            rig.pair = Some([second.await?.into_buffer(), first.await?.into_buffer()]);
        }
        Ok(())
    });
    an_eager_send_ahead_of_its_receive_costs_nothing(ProgressPlace::Manual, async |rig| {
        rig.both_ways(async |sender, receiver, tile| {
            let tile = sender.send(1, tile).await?;
            // Waiting for the later message makes the first one arrive unexpected.
            sender.send_value(2, 0u64).await?;
            let tile = receiver.recv_into(2, tile).await?.into_buffer();
            Ok(receiver.recv_into(1, tile).await?.into_buffer())
        }).await
    });
}

#[test]
fn an_allocation_from_a_held_lease_makes_no_system_call() {
    alone(|| {
        // Its box holds the lease.
        let rig = Rig::new(ProgressPlace::Manual);
        let peer = rig.to_one.clone();
        let step = move || {
            let theirs = block_on(peer.alloc::<u64>(16)).unwrap();
            block_on(theirs.put_value(15, 1)).unwrap();
        };
        assert_eq!(first_system_call(ROUNDS, step), None);
    });
}

#[test]
fn a_message_through_a_pipe_costs_nothing_and_is_read_where_it_was_written() {
    alone(|| {
        let [zero, one] = pair(World::builder().progress_place(ProgressPlace::Manual));
        let mut reader = other(&one).pipe_reader::<u64>("p", 1000).unwrap();
        let opening =
            futures::future::select(other(&zero).pipe_writer::<u64>("p"), one.notified(0));
        let futures::future::Either::Left((Ok(mut writer), _)) = block_on(opening) else {
            panic!("it does not open")
        };
        let mut step = move || {
            let mut room = block_on(writer.reserve(9)).unwrap();
            room[8] = 7;
            // The two map the ring at different addresses, but at the start of a page.
            let place = room.as_ptr().addr() % 4096;
            room.commit().unwrap();
            let message = block_on(reader.recv()).unwrap().unwrap();
            assert_eq!((message[8], message.as_ptr().addr() % 4096), (7, place));
        };
        (0..ROUNDS).for_each(|_| step());
        let before = (allocations(), zero.endpoint().stats().heap_used());
        (0..ROUNDS).for_each(|_| step());
        assert_eq!((allocations(), zero.endpoint().stats().heap_used()), before);
        assert_eq!(first_system_call(ROUNDS, step), None);
    });
}

fn a_ping_pong_makes_no_allocation(transport: &str) {
    let ranks = Processes::ranks(2).env("RMA_TRANSPORT", transport).env("RMA_PROVIDER", "tcp");
    let outcome = ranks.join(async |world| {
        let peer = other(&world);
        let (mut ours, mut theirs) = (world.buf::<u64>(8)?, world.buf::<u64>(8)?);
        let mut before = 0;
        // tokio allocates the first time that a task yields, as one does whose budget has run out.
        tokio::task::yield_now().await;
        for round in 0..4_000 {
            if round == 2_000 {
                before = allocations();
            }
            // Warming up includes a message that comes early, and a wait long enough to sleep.
            if round < 8 && round % 2 == world.rank() as u64 {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            let receive = peer.recv_into(round, theirs);
            ours = peer.send(round, ours).await?;
            theirs = receive.await?.into_buffer();
        }
        assert_eq!(allocations() - before, 0);
        world.close().await
    });
    outcome.succeeds();
}

cases! { a_ping_pong_makes_no_allocation:
    a_ping_pong_between_processes_makes_no_allocation("shm");
    a_ping_pong_over_the_fabric_makes_no_allocation("fabric");
    a_ping_pong_over_tcp_makes_no_allocation("tcp");
}

#[test]
fn the_counters_see_an_allocation_and_a_system_call() {
    alone(|| {
        let before = allocations();
        drop(std::hint::black_box(Box::new(1)));
        assert_eq!(allocations() - before, 1);
        assert_eq!(first_system_call(1, std::thread::yield_now), Some(libc::SYS_sched_yield));
    });
}
