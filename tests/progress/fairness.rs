//! Work that never runs out starves nothing else.

use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use rma_async::{ProgressMode, ProgressPlace, Result, World};

use crate::support::processes::alone;
use crate::support::{MIB, cases, one_thread_runtime, other, pair, settles_at};

/// Repeats `step` on a runtime of one thread until another task's timer has fired.
fn lets_others_run(
    mode: ProgressMode,
    place: ProgressPlace,
    step: impl AsyncFn(&[World; 2]) -> Result<()>,
) {
    alone(|| {
        one_thread_runtime().block_on(async {
            let worlds = pair(World::builder().progress_mode(mode).progress_place(place));
            step(&worlds).await.unwrap();
            let timer = tokio::spawn(async { tokio::time::sleep(Duration::from_millis(5)).await });
            while !timer.is_finished() {
                step(&worlds).await.unwrap();
            }
            timer.await.unwrap();
        });
    });
}

async fn put_to_self([world, _]: &[World; 2]) -> Result<()> {
    world.expose(world.buf::<u64>(1)?)?.put_value(0, 1).await
}

async fn pass_message([zero, one]: &[World; 2]) -> Result<()> {
    other(zero).send_value(1, 1u8).await?;
    other(one).recv_value::<u8>(1).await.map(drop)
}

async fn use_peer([zero, one]: &[World; 2]) -> Result<()> {
    let (theirs, mut batch) = (other(zero).alloc::<u64>(1).await?, other(zero).batch());
    theirs.put_notify(0, theirs.get(0, zero.buf(1)?).await?, 1).await?;
    other(one).notified(1).await?;
    batch.put(&theirs, 0, &[theirs.fetch_add(0, 1).await?])?;
    batch.finish().await.map(drop)
}

cases! { lets_others_run:
    ready_remote_operations_let_timers_run(ProgressMode::Adaptive, ProgressPlace::Thread, use_peer);
    ready_puts_let_timers_run(ProgressMode::Adaptive, ProgressPlace::Thread, put_to_self);
    ready_messages_let_timers_run(ProgressMode::Adaptive, ProgressPlace::Thread, pass_message);
    polling_on_the_runtime_lets_timers_run(ProgressMode::Poll, ProgressPlace::Runtime, pass_message);
}

/// A rank is dialled while its progress task has a long backlog of copying.
fn answers_while_copying(mode: ProgressMode) {
    const BACKLOG: usize = 1_000;
    alone(|| {
        let [busy, caller] = pair(World::builder().progress_mode(mode));
        let region = busy.expose(busy.buf::<u8>(8 * MIB).unwrap()).unwrap();
        let tile = busy.buf_from(&vec![1; 8 * MIB]).unwrap().freeze();
        let mut puts: Vec<_> = (0..BACKLOG).map(|_| region.put(0, tile.clone())).collect();
        settles_at(1, || block_on(region.get_value(0)).unwrap());
        block_on(other(&caller).attach(region.token())).unwrap();
        let last = puts.pop().unwrap().now_or_never();
        assert!(last.is_none(), "the caller was answered only after all the copying");
    });
}

cases! { answers_while_copying:
    adaptive_progress_answers_a_new_peer_between_copies(ProgressMode::Adaptive);
    interrupt_progress_answers_a_new_peer_between_copies(ProgressMode::Interrupt);
}
