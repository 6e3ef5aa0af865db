//! Worlds within this process whose ranks believe themselves on several hosts.

use std::sync::{Barrier, Mutex};

use rma_async::{Builder, Result, World};

/// What each rank gets when it joins with its builder, through an allgather between threads.
pub fn join_all(builders: Vec<Builder>) -> Vec<Result<World>> {
    let size = builders.len();
    let (table, barrier) = (Mutex::new(vec![Vec::new(); size]), Barrier::new(size));
    let join = |rank: usize, builder: Builder| {
        builder.init_with_allgather(rank, size, |ours, all| {
            table.lock().unwrap()[rank] = ours.to_vec();
            barrier.wait();
            all.copy_from_slice(&table.lock().unwrap().concat());
            barrier.wait();
            Ok(())
        })
    };
    std::thread::scope(|scope| {
        let ranks = builders.into_iter().enumerate();
        let threads: Vec<_> =
            ranks.map(|(rank, builder)| scope.spawn(move || join(rank, builder))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn worlds_on_hosts(
    builder: Builder,
    ranks: usize,
    host_of: fn(usize) -> usize,
) -> Result<Vec<World>> {
    let builders = (0..ranks).map(|rank| builder.clone().host_id(host_of(rank).to_string()));
    join_all(builders.collect()).into_iter().collect()
}
