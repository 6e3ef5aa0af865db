//! A prefill worker: computes a cache in its own pool, and puts it where the request says.

use rma_async::service::{Server, Service, async_trait};
use rma_async::{Address, Endpoint, Peer, Pool};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::Args;
use crate::protocol::{CONCURRENCY, Outcome, Prefill, Result, cache};

struct Worker(Pool<u64>);

impl Worker {
    /// If the request is aborted, this future is dropped. That cancels the put, and its pages return to the pool.
    async fn prefill(&self, decode: &Peer, request: Prefill) -> rma_async::Result<()> {
        let theirs = decode.attach(request.pages).await?;
        let mut ours = self.0.alloc(theirs.len() / self.0.page_len()).await?;
        for (index, page) in ours.iter_mut().enumerate() {
            page.iter_mut().zip(cache(request.id, index)).for_each(|(word, value)| *word = value);
        }
        theirs.put(0, ours).cancel_on_drop().await?;
        Ok(())
    }
}

#[async_trait]
impl Service for Worker {
    type Request = Prefill;
    type Reply = Outcome;

    async fn call(&self, decode: Peer, request: Prefill) -> Outcome {
        self.prefill(&decode, request).await.map_err(|error| error.to_string())
    }
}

pub async fn run(endpoint: &Endpoint, address: &Address, args: &Args) -> Result<()> {
    // A worker that is stopped would otherwise outlive its decode worker.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let pages = CONCURRENCY * usize::from(args.pages);
    let pool = endpoint.pool(vec![0; pages * args.page_len()], args.page_len())?;
    Ok(Server::new(Worker(pool)).serve_peer(endpoint.connect(address).await?).await?)
}
