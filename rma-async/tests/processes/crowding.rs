//! Many ranks at once, on few cores.

use std::time::Duration;

use futures::future::try_join_all;
use rma_async::window::{Fence, Locks, Pscw, Window};

use crate::support::kernel::{cpu_time, use_one_core};
use crate::support::processes::{Processes, as_rank, job};

#[test]
fn eight_ranks_on_one_core_pass_1000_barriers_in_under_a_second_of_cpu() {
    let outcome = Processes::ranks(8).run(|| {
        use_one_core();
        as_rank(async |world| {
            world.barrier().await?;
            let before = cpu_time();
            for _ in 0..1_000 {
                world.barrier().await?;
            }
            world.peer(0)?.send_value(1, (cpu_time() - before).as_secs_f64()).await?;
            if world.rank() == 0 {
                let times = try_join_all((0..world.size()).map(|_| world.recv::<f64>(1))).await?;
                let total = Duration::from_secs_f64(times.iter().map(|time| time[0]).sum());
                assert!(total < Duration::from_secs(1), "they used {total:?}");
            }
            world.close().await
        });
    });
    outcome.succeeds();
}

/// There are more ranks than a lock word has seats.
#[test]
fn sixty_four_ranks_start_exchange_in_a_ring_in_every_mode_and_close() {
    job(64, async |world| {
        let (rank, size) = (world.rank(), world.size());
        let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
        let epoch = Window::<usize, Fence>::allocate(&world, 1).await?.fence().await?;
        drop(epoch.target(right).await?.put_value(0, rank));
        assert_eq!(*epoch.end().await?, [left]);

        let exposure = Window::<usize, Pscw>::allocate(&world, 1).await?.post([right]).await?;
        drop(exposure.start([left]).await?.target(left).await?.put_value(0, rank));
        assert_eq!(*exposure.wait().await?, [right]);

        let counters = Window::<usize, Locks>::allocate(&world, 1).await?;
        for target in [right, 0, 0, 0] {
            let counter = counters.lock(target).await?;
            drop(counter.put_value(0, counter.get_value(0).await? + 1));
        }
        assert_eq!(*counters.free().await?, [if rank == 0 { 1 + 3 * size } else { 1 }]);
        world.close().await
    });
}
