//! Many ranks at once, on few cores.

use std::time::Duration;

use futures::future::try_join_all;

use crate::support::ON_NETWORK;
use crate::support::kernel::{cpu_time, use_one_core};
use crate::support::processes::{Processes, as_rank};

/// Over tcp, an unoptimised build needs about a second for the 24,000 messages alone. A rank that spun
/// would add a time slice to each.
const MOST: Duration = Duration::from_secs(if ON_NETWORK { 3 } else { 1 });

#[test]
fn eight_ranks_on_one_core_pass_1000_barriers_without_spinning() {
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
                assert!(total < MOST, "they used {total:?}");
            }
            world.close().await
        });
    });
    outcome.succeeds();
}
