//! The decode worker: makes the requests, aborts some, and checks every page.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::time::{Duration, Instant};

use futures::{TryStreamExt, stream};
use indicatif::ProgressBar;
use rma_async::service::Client;
use rma_async::{Endpoint, ErrorKind, Listener, Pages, Pool};
use serde::Serialize;
use tokio::sync::watch;

use crate::Args;
use crate::chaos::{MISHAPS, Workers};
use crate::protocol::{CONCURRENCY, Outcome, Prefill, Result, cache};

/// One request in this many has a timeout. The timeouts grow from zero to this time over the run.
const ABORT_ONE_IN: u64 = 8;
const LATEST_ABORT: Duration = Duration::from_millis(3);

#[derive(Serialize)]
pub struct Report {
    pub verified: bool,
    requests: u64,
    aborted: u64,
    stopped: usize,
    killed: usize,
    quarantined: usize,
    gb_per_s: f64,
    transport: String,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requests, aborted, stopped, killed, quarantined, gb_per_s, transport, .. } =
            self;
        writeln!(
            f,
            "{requests} requests over {transport} at {gb_per_s:.2} GB/s; {aborted} were aborted"
        )?;
        writeln!(
            f,
            "workers were stopped {stopped} times and killed {killed} times; {quarantined} pages are quarantined"
        )?;
        f.write_str(if self.verified { "verified: every page was right" } else { "NOT VERIFIED" })
    }
}

struct Decode {
    pool: Pool<u64>,
    workers: watch::Sender<Vec<Client<Prefill, Outcome>>>,
    /// The pages that were zeroed after an abort. A late write would show in them.
    is_zeroed: RefCell<Vec<bool>>,
    is_right: Cell<bool>,
    aborted: Cell<u64>,
    bytes: Cell<usize>,
    transport: RefCell<String>,
    progress: ProgressBar,
}

impl Decode {
    async fn accept(&self, listener: &Listener) -> Result<()> {
        loop {
            let worker = listener.accept().await?;
            // A worker that was killed while it waited to be accepted has no transport.
            let Some(transport) = worker.transport_name() else { continue };
            self.transport.replace(transport);
            // It is our own program, so over RDMA it may have the key to the pool.
            worker.trust();
            self.workers.send_modify(|workers| workers.push(Client::new(worker)));
        }
    }

    fn require(&self, is_right: bool) {
        self.is_right.update(|so_far| so_far && is_right);
    }

    fn check_for_late_writes(&self, pages: &Pages<u64>) {
        for (&number, page) in pages.numbers().iter().zip(pages.iter()) {
            let is_zeroed = std::mem::take(&mut self.is_zeroed.borrow_mut()[number]);
            self.require(!is_zeroed || page.iter().all(|&word| word == 0));
        }
    }

    async fn request(&self, id: u64, count: usize, timeout: Option<Duration>) -> Result<()> {
        let mut worker = {
            let mut workers = self.workers.subscribe();
            let workers = workers.wait_for(|workers| !workers.is_empty()).await?;
            workers[fastrand::usize(..workers.len())].clone()
        };
        if let Some(timeout) = timeout {
            worker = worker.with_timeout(timeout);
        }
        let pages = self.pool.alloc(count).await?;
        self.check_for_late_writes(&pages);

        let region = worker.peer().endpoint().expose(pages)?;
        let called =
            async { worker.call(&Prefill { id, pages: region.grant(worker.peer())? }).await };
        let (called, revoked) = (called.await, region.revoke().await);

        match (called, revoked) {
            (Ok(outcome), Ok(pages)) => self.consume(id, outcome.map(|()| pages)?),
            (Err(error), _) | (_, Err(error))
                if !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::PeerLost) =>
            {
                return Err(error.into());
            }
            (called, revoked) => {
                if called.is_err_and(|error| error.kind() == ErrorKind::PeerLost) {
                    let is_other =
                        |other: &Client<_, _>| other.peer().rank() != worker.peer().rank();
                    self.workers.send_modify(|workers| workers.retain(is_other));
                }
                self.abort(revoked.ok());
            }
        }
        self.progress.inc(1);
        Ok(())
    }

    fn consume(&self, id: u64, pages: Pages<u64>) {
        for (index, page) in pages.iter().enumerate() {
            let differences = page.iter().zip(cache(id, index)).map(|(word, value)| word ^ value);
            self.require(differences.fold(0, |all, bits| all | bits) == 0);
            self.bytes.update(|bytes| bytes + size_of_val(page));
        }
    }

    /// There are no pages if they have been quarantined.
    fn abort(&self, pages: Option<Pages<u64>>) {
        self.aborted.update(|aborted| aborted + 1);
        let Some(mut pages) = pages else { return };
        pages.iter_mut().for_each(|page| page.fill(0));
        pages.numbers().iter().for_each(|&number| self.is_zeroed.borrow_mut()[number] = true);
    }
}

pub async fn run(endpoint: &Endpoint, args: &Args) -> Result<Report> {
    // Over RDMA, each death may quarantine the pages of all the requests that are in flight.
    let (most, requests) = (usize::from(args.pages), args.requests);
    let pages = (1 + MISHAPS) * CONCURRENCY * most;
    let decode = Decode {
        pool: endpoint.pool(vec![0; pages * args.page_len()], args.page_len())?,
        workers: watch::Sender::default(),
        is_zeroed: vec![true; pages].into(),
        is_right: true.into(),
        aborted: 0.into(),
        bytes: 0.into(),
        transport: RefCell::default(),
        progress: ProgressBar::new(requests),
    };
    let listener = endpoint.listen("127.0.0.1:0")?;
    let (workers, start) = (Workers::start(listener.address(), args.workers)?, Instant::now());
    let step = async |id| {
        workers.harm_if_due(id, requests).await?;
        let timeout = LATEST_ABORT.mul_f64(id as f64 / requests as f64);
        let timeout = id.is_multiple_of(ABORT_ONE_IN).then_some(timeout);
        decode.request(id, fastrand::usize(1..=most), timeout).await
    };
    let all = stream::iter((0..requests).map(Ok)).try_for_each_concurrent(CONCURRENCY, &step);
    tokio::select! {
        outcome = all => outcome?,
        outcome = decode.accept(&listener) => outcome?,
        outcome = workers.watch() => outcome?,
    }
    let (seconds, quarantined) = (start.elapsed().as_secs_f64(), decode.pool.quarantined());
    decode.progress.finish_and_clear();
    decode.require(decode.pool.free() + quarantined == pages);
    decode.check_for_late_writes(&decode.pool.try_alloc(decode.pool.free())?);
    Ok(Report {
        verified: decode.is_right.get(),
        requests,
        aborted: decode.aborted.get(),
        stopped: workers.stopped.get(),
        killed: workers.killed.get(),
        quarantined,
        gb_per_s: decode.bytes.get() as f64 / seconds / 1e9,
        transport: decode.transport.take(),
    })
}
