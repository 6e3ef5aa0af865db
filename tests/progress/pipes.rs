//! Pipes between threads and processes that wait for each other.

use std::time::Duration;

use rma_async::World;

use crate::support::processes::{Processes, alone_on_tokio};
use crate::support::{cases, other, pair};

/// Pauses of all lengths around the time that an end spins, so that bells are armed at every step.
fn no_wake_up_is_lost(mode: &str) {
    const MESSAGES: u64 = 6000;
    let ranks = Processes::ranks(2).env("RMA_PROGRESS_MODE", mode).env("RMA_SPIN", "20us");
    let outcome = ranks.join(async |world| {
        let (peer, rank) = (other(&world), world.rank() as u64);
        let pause = |number: u64| {
            let random = (number * 2 + rank).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let until = std::time::Instant::now()
                + Duration::from_nanos(if random.is_multiple_of(3) { random % 60_000 } else { 0 });
            while std::time::Instant::now() < until {}
        };
        let len_of = |number: u64| [1, 8, 9, 30, 100][number as usize * 7 % 11 % 5];
        if rank == 0 {
            let mut writer = peer.pipe_writer::<u64>("p").await?;
            for number in 0..MESSAGES {
                pause(number);
                writer.send(vec![number; len_of(number)]).await?;
            }
            writer.close().await?;
        } else {
            let mut reader = peer.pipe_reader::<u64>("p", 64)?;
            // Another thread frees them, and never polls.
            let (hand, handed) = std::sync::mpsc::channel();
            let freeing = std::thread::spawn(move || handed.into_iter().count());
            for number in 0..MESSAGES {
                let message = reader.recv().await?.unwrap();
                assert_eq!(*message, vec![number; len_of(number)]);
                pause(number);
                if number % 2 == 0 {
                    hand.send(message).unwrap();
                }
            }
            drop(hand);
            assert_eq!((freeing.join().unwrap(), reader.recv().await?.is_none()), (3000, true));
        }
        world.close().await
    });
    outcome.succeeds();
}

cases! { no_wake_up_is_lost:
    a_pipe_loses_no_wake_up_on_interrupts("interrupt");
    a_pipe_loses_no_wake_up_while_spinning("adaptive");
}

#[test]
fn messages_that_were_held_back_go_with_no_further_call() {
    alone_on_tokio(async {
        let [zero, one] = pair(World::builder());
        let mut reader = other(&one).pipe_reader::<u8>("p", 4096)?;
        let mut writer = other(&zero).pipe_writer::<u8>("p").await?;
        for round in 0..50 {
            for value in 0..3 {
                writer.send([round, value]).await?;
            }
            // Only the other rank is polled from here on.
            for value in 0..3 {
                assert_eq!(*reader.recv().await?.unwrap(), [round, value]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_pipe_that_is_always_ready_lets_other_tasks_run() {
    alone_on_tokio(async {
        let own = World::local(1)?[0].peer(0)?;
        let (mut reader, mut writer) =
            (own.pipe_reader::<u8>("p", 4096)?, own.pipe_writer::<u8>("p").await?);
        let other_task = tokio::spawn(async {});
        while !other_task.is_finished() {
            writer.send([1]).await?;
            assert_eq!(*reader.recv().await?.unwrap(), [1]);
        }
        Ok(())
    });
}
