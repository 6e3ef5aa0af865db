//! Operations complete with no calls, while every tokio worker computes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use futures::executor::block_on;
use rma_async::{ProgressMode, Result, World};

use crate::support::processes::alone;
use crate::support::{MIB, cases, other, pair, settles_at};

const WORKERS: usize = 2;

/// `idle` polls its transfers and barriers only after `active` has seen their effects.
async fn operate(idle: World, active: World) -> Result<()> {
    let (to_active, to_idle) = (other(&idle), other(&active));
    let region = idle.expose(idle.buf_from(&[7u8; 64])?)?;
    assert_eq!(to_idle.attach(region.token()).await?.get_value(63).await?, 7);
    assert_eq!(to_idle.alloc::<u8>(4 * MIB).await?.get_value(MIB).await?, 0);

    let target = active.expose(active.buf::<u8>(8 * MIB)?)?;
    let remote = to_active.attach(target.token()).await?;
    let put = remote.put_notify(0, idle.buf_from(&vec![9; 8 * MIB])?, 1);
    to_idle.notified(1).await?;
    assert!(*target.revoke().await? == *vec![9; 8 * MIB]);

    let receive = to_active.recv::<u8>(2);
    to_idle.send(2, active.buf_from(&vec![5u8; 8 * MIB])?).await?;

    let barriers = [idle.barrier(), idle.barrier()];
    active.barrier().await?;
    active.barrier().await?;

    let used = active.endpoint().stats().heap_used();
    let alloc = to_active.alloc::<u8>(32 * MIB);
    settles_at(true, || active.endpoint().stats().heap_used() >= used + 16 * MIB);

    assert_eq!(alloc.await?.len(), 32 * MIB);
    assert_eq!(put.await?.len(), 8 * MIB);
    assert!(*receive.await? == *vec![5; 8 * MIB]);
    futures::future::try_join_all(barriers).await.map(drop)
}

fn completes_while_workers_compute(mode: ProgressMode) {
    alone(|| {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(WORKERS).enable_all().build().unwrap();
        let _context = runtime.enter();
        let [idle, active] = pair(World::builder().progress_mode(mode));
        let (started, is_over) =
            (Arc::new(Barrier::new(WORKERS + 1)), Arc::new(AtomicBool::new(false)));
        for _ in 0..WORKERS {
            let (started, is_over) = (started.clone(), is_over.clone());
            runtime.spawn(async move {
                started.wait();
                while !is_over.load(SeqCst) {
                    std::hint::spin_loop();
                }
            });
        }
        started.wait();
        let result = std::thread::spawn(|| block_on(operate(idle, active))).join();
        is_over.store(true, SeqCst);
        result.unwrap().unwrap();
    });
}

cases! { completes_while_workers_compute:
    adaptive_progress_needs_no_worker_and_no_call(ProgressMode::Adaptive);
    polling_progress_needs_no_worker_and_no_call(ProgressMode::Poll);
    interrupt_progress_needs_no_worker_and_no_call(ProgressMode::Interrupt);
}

#[test]
fn a_task_that_lingers_after_a_copy_still_answers_peers() {
    alone(|| {
        let [idle, active] = pair(World::builder().spin(std::time::Duration::from_secs(3600)));
        let run = async {
            let theirs = other(&idle).alloc::<u8>(32 * MIB).await?;
            theirs.put(0, idle.buf(32 * MIB)?).await?;
            other(&active).alloc::<u8>(64).await
        };
        assert_eq!(block_on(run).unwrap().len(), 64);
    });
}
