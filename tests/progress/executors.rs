//! The futures need no tokio.

use futures::executor::{LocalPool, block_on};
use futures::task::SpawnExt;
use rma_async::{
    Buf, Failed, Message, Notifications, Operation, Remote, RemoteBox, Transfer, World,
};

use crate::support::processes::{alone, alone_async};
use crate::support::{one_thread_runtime, other, pair};
use crate::tour::{tour, tour_both};

const _: () = {
    const fn can_be_spawned<T: Send + 'static>() {}
    can_be_spawned::<Transfer<Buf<u8>>>();
    can_be_spawned::<Operation<Message<Buf<u8>>, Failed<Buf<u8>>>>();
    can_be_spawned::<Operation<Remote<u8>>>();
    can_be_spawned::<Operation<RemoteBox<u8>>>();
    can_be_spawned::<Operation<(), Failed<RemoteBox<u8>>>>();
    can_be_spawned::<Notifications>();
};

#[test]
fn the_futures_run_under_block_on() {
    alone(|| {
        let threads =
            pair(World::builder()).map(|world| std::thread::spawn(|| block_on(tour(world))));
        threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
    });
}

#[test]
fn the_futures_run_as_tasks_of_a_local_pool() {
    alone(|| {
        let mut pool = LocalPool::new();
        let spawn = |world| pool.spawner().spawn_with_handle(tour(world)).unwrap();
        let tasks = pair(World::builder()).map(spawn);
        pool.run_until(futures::future::try_join_all(tasks)).unwrap();
    });
}

#[test]
fn the_futures_run_under_block_on_in_a_tokio_task_whose_budget_is_spent() {
    alone(|| {
        let runtime = one_thread_runtime();
        let task = runtime.spawn(async {
            let worlds = pair(World::builder());
            block_on(async {
                let theirs = other(&worlds[0]).alloc::<u64>(1).await.unwrap();
                for count in 0..1_000 {
                    assert_eq!(theirs.fetch_add(0, 1).await.unwrap(), count);
                }
                tour_both(worlds).await;
            });
        });
        runtime.block_on(task).unwrap();
    });
}

#[test]
fn a_future_that_moves_to_another_thread_wakes_that_one() {
    alone_async(async {
        let [zero, one] = pair(World::builder().spin(std::time::Duration::ZERO));
        let mut receive = other(&zero).recv_value::<u8>(1);
        assert!(futures::poll!(&mut receive).is_pending());
        let (parked, is_parked) = futures::channel::oneshot::channel();
        let thread = std::thread::spawn(|| {
            block_on(futures::future::join(receive, async { parked.send(()).unwrap() })).0
        });
        is_parked.await.unwrap();
        other(&one).send_value(1, 7u8).await?;
        assert_eq!(thread.join().unwrap()?, 7);
        Ok(())
    });
}
