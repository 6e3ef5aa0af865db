//! The task runtime: a task changes one tile, once that and the tiles that it reads are there.
//!
//! A rank has only so many tasks alive, and only those ask for remote tiles. That cannot deadlock
//! if all ranks submit in one order, in which a task follows its inputs: the first unfinished task
//! of the job is then alive, and its inputs are finished. Sends must not count as tasks, since one
//! may wait for a reader that has no room for its task yet.

use std::collections::HashMap;

use futures::channel::oneshot;
use futures::future::{self, BoxFuture, FutureExt, Shared, try_join_all};
use rma_async::{Buf, Frozen};
use tokio::task::JoinSet;

use crate::job::Result;
use crate::pool::Pool;
use crate::post::Post;
use crate::tiling::At;

/// The live tasks for each thread of the pool: enough that it has work while some wait for inputs.
const TASKS_PER_THREAD: usize = 128;

/// A tile as the last task that was submitted for it will leave it. Only the next one awaits it.
type Draft = BoxFuture<'static, Buf<f64>>;
/// A tile of the factor, ours or another rank's. Any number of tasks await it.
type Final = Shared<BoxFuture<'static, rma_async::Result<Frozen<f64>>>>;

pub struct Flow {
    post: Post,
    pool: Pool,
    drafts: HashMap<At, Draft>,
    ours: HashMap<At, Final>,
    theirs: HashMap<At, Final>,
    tasks: JoinSet<rma_async::Result<()>>,
    sends: JoinSet<rma_async::Result<()>>,
    submitted: u64,
}

impl Flow {
    pub fn new(post: Post, pool: Pool, tiles: HashMap<At, Buf<f64>>) -> Self {
        let drafts = tiles.into_iter().map(|(at, tile)| (at, future::ready(tile).boxed()));
        Self {
            post,
            pool,
            drafts: drafts.collect(),
            ours: HashMap::new(),
            theirs: HashMap::new(),
            tasks: JoinSet::new(),
            sends: JoinSet::new(),
            submitted: 0,
        }
    }

    /// Waits for room, and spawns a task that applies `kernel` to our tile `at` and the final `inputs`.
    pub async fn submit<const N: usize>(
        &mut self,
        at: At,
        inputs: [At; N],
        kernel: impl FnOnce(&mut [f64], [&[f64]; N]) + Send + 'static,
    ) -> Result<()> {
        while self.tasks.len() >= TASKS_PER_THREAD * self.pool.threads() {
            self.reap().await?;
        }
        let (done, next) = oneshot::channel();
        // A task that fails reports why. Those behind it stay silent until the flow is dropped.
        let next = async {
            match next.await {
                Ok(tile) => tile,
                Err(oneshot::Canceled) => future::pending().await,
            }
        };
        let draft = self.drafts.insert(at, next.boxed()).expect("the tile is ours, and not final");
        let inputs = inputs.map(|at| self.input(at));
        let (pool, turn) = (self.pool.clone(), self.submitted);
        self.submitted += 1;
        self.tasks.spawn(async move {
            let inputs = try_join_all(inputs).await?;
            let mut tile = draft.await;
            let work = move || {
                kernel(&mut tile, std::array::from_fn(|index| &*inputs[index]));
                tile
            };
            // Nobody listens once the rank has failed.
            drop(done.send(pool.run(turn, work).await));
            Ok(())
        });
        Ok(())
    }

    /// Says that a tile has had its last task. When that ends, the tile goes to its readers.
    pub fn publish(&mut self, at: At) {
        let draft = self.drafts.remove(&at).expect("the tile is ours, and not final");
        let tile = draft.map(|tile| Ok(tile.freeze())).boxed().shared();
        self.ours.insert(at, tile.clone());
        let post = self.post.clone();
        self.sends.spawn(async move { post.send(at, tile.await?).await });
    }

    /// Says that no later task reads `column`, so each remote tile of it is freed with its last task.
    pub fn release(&mut self, column: usize) {
        self.theirs.retain(|&(_, j), _| j != column);
    }

    /// Waits for every task and send, and gives the tiles that were published.
    pub async fn finish(mut self) -> Result<HashMap<At, Frozen<f64>>> {
        while !(self.tasks.is_empty() && self.sends.is_empty()) {
            self.reap().await?;
        }
        let mut tiles = HashMap::new();
        for (at, tile) in self.ours {
            tiles.insert(at, tile.await?);
        }
        Ok(tiles)
    }

    fn input(&mut self, at: At) -> Final {
        if self.post.tiling.owner(at) == self.post.world.rank() {
            return self.ours[&at].clone();
        }
        let receive = || self.post.clone().receive(at).boxed().shared();
        self.theirs.entry(at).or_insert_with(receive).clone()
    }

    /// Waits for a task or a send to end, and fails if that has.
    async fn reap(&mut self) -> Result<()> {
        let ended = tokio::select! {
            Some(ended) = self.tasks.join_next() => ended,
            Some(ended) = self.sends.join_next() => ended,
        };
        Ok(ended??)
    }
}
