//! Turns settings into a running endpoint: finds the other ranks, opens the transports, starts progress.

mod allgather;
mod census;
mod launchers;
mod records;
mod routed;
mod startup;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use futures::channel::oneshot;
use rma_core::Rank;
use rma_core::error::{Cause, Error, Result, invalid, system};
use rma_launch::Member;
use rma_sim::Network;

pub(crate) use allgather::Allgather;
pub(crate) use launchers::spawn_unless_launched;

use crate::memory::default_heap_limit;
use crate::progress;
use crate::progress::Handle;
use crate::settings::{Settings, Transport};
use census::Census;
pub(crate) use records::HostId;
use records::{Arrival, Job, Record};
use startup::Startup;

/// What a launcher offers. Its calls block.
trait Bootstrap {
    fn rank(&self) -> Rank;

    fn size(&self) -> Rank;

    /// Publishes `value` unless it is empty, and waits until every rank has come this far.
    fn exchange(&mut self, key: &'static str, value: &[u8]) -> Result<()>;

    /// Tells the others, who would otherwise wait for ever in the exchanges of `keys`.
    fn give_up(&mut self, _keys: &[&'static str], _error: &Error) {}

    /// What the latest exchange published.
    fn store(&self) -> Arc<dyn Store>;

    /// Our own launcher, which also tells of deaths.
    fn member(&self) -> Option<Arc<Member>> {
        None
    }
}

trait Store: Send + Sync {
    fn get(&self, rank: Rank, key: &'static str) -> Result<Vec<u8>>;
}

/// One value for each rank, whatever the key.
impl Store for Vec<Vec<u8>> {
    fn get(&self, rank: Rank, _key: &'static str) -> Result<Vec<u8>> {
        Ok(self[rank as usize].clone())
    }
}

fn failure(why: impl ToString) -> Error {
    Cause::Bootstrap(why.to_string()).into()
}

/// Runs a blocking call on a thread of its own, so that the caller can be on any executor.
async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    rma_os::thread::spawn("rma-bootstrap", move || sender.send(call()).is_ok())
        .map_err(|error| system("start a thread", error))?;
    receiver.await.map_err(failure)?
}

pub(crate) async fn host_of(handle: &Handle, rank: Rank) -> Result<String> {
    match handle.host_of.get().filter(|_| rank != handle.rank).cloned() {
        Some(look_up) => blocking(move || look_up(rank)).await,
        None => Ok(handle.settings.host_name()),
    }
}

fn run(handle: Arc<Handle>) -> Result<Arc<Handle>> {
    progress::start(&handle.engine).map(|()| handle)
}

/// A rank with bad `settings` finds its launcher all the same, so that the others do not wait for it.
pub(crate) async fn join(settings: Result<Settings>) -> Result<Arc<Handle>> {
    let join = move || match launchers::find() {
        Ok(Some(mut launcher)) => join_through(&mut *launcher, settings),
        Ok(None) => Ok(open_all(&settings?, 1, None)?.remove(0)),
        Err(error) => settings.and(Err(error)),
    };
    run(blocking(join).await?)
}

pub(crate) fn join_by_allgather(
    mut allgather: Allgather<'_>,
    settings: Result<Settings>,
) -> Result<Arc<Handle>> {
    launchers::reserve();
    run(join_through(&mut allgather, settings)?)
}

/// Three exchanges: every rank's host, what rank 0 makes of those, and every rank's address.
/// Ranks enter the census before the second, and count between that and the third.
fn join_through(bootstrap: &mut dyn Bootstrap, settings: Result<Settings>) -> Result<Arc<Handle>> {
    const KEYS: [&str; 3] = [Arrival::KEY, Job::KEY, records::Card::KEY];
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let ours = settings.and_then(|settings| Ok((Arrival::new(&settings)?, settings)));
    let (ours, settings) = ours.inspect_err(|error| bootstrap.give_up(&KEYS, error))?;
    bootstrap.exchange(Arrival::KEY, &ours.encode())?;

    let store = bootstrap.store();
    let entered = Arrival::fetch(&*store, 0).and_then(|first| {
        let job = (rank == 0).then(|| Job::new(&settings, per_host(&*store, size, ours.host)?));
        Ok((job.transpose()?, Census::enter(u128::from_le_bytes(first.census), size)?))
    });
    let (job, census) = entered.inspect_err(|error| bootstrap.give_up(&KEYS[1..], error))?;
    bootstrap.exchange(Job::KEY, &job.map(|job| job.encode()).unwrap_or_default())?;

    let startup = Job::fetch(&*bootstrap.store(), 0).and_then(|job| {
        check_agreement(&settings, &job)?;
        // Our own launcher starts all its ranks on this host.
        let settings =
            with_heap_share(settings, || census.heap_limit(bootstrap.member().is_some()));
        Startup::open(job, rank, size, settings, None)
    });
    let startup = startup.inspect_err(|error| bootstrap.give_up(&KEYS[2..], error))?;
    // Nobody dials until everybody listens.
    bootstrap.exchange(records::Card::KEY, &startup.card())?;
    drop(census);
    startup.start(bootstrap.store(), bootstrap.member(), false)
}

/// How many consecutive ranks share our host, which is the first, or `None` if all do. It fetches no more than the
/// ranks of one host and one other.
fn per_host(store: &dyn Store, size: Rank, ours: HostId) -> Result<Option<Rank>> {
    for rank in 1..size {
        if Arrival::fetch(store, rank)?.host != ours {
            return Ok(Some(rank));
        }
    }
    Ok(None)
}

fn with_heap_share(mut settings: Settings, share: impl FnOnce() -> usize) -> Settings {
    if settings.is_heap_limit_default {
        settings.heap_limit = share();
    }
    settings
}

fn check_agreement(settings: &Settings, job: &Job) -> Result<()> {
    for only in [Transport::Fabric, Transport::Tcp] {
        if (job.only() == Some(only)) != (settings.transport == only) {
            return Err(invalid(format!(
                "RMA_TRANSPORT is {only} on only one of this rank and rank 0; all ranks must agree"
            )));
        }
    }
    if job.spans_hosts() && settings.transport == Transport::Shm {
        return Err(invalid(
            "RMA_TRANSPORT is shm, but the ranks differ in host, network namespace, user or RMA_HOST_ID; set it to auto",
        ));
    }
    Ok(())
}

pub(crate) fn alone(settings: Settings) -> Result<Arc<Handle>> {
    let startup = Startup::alone(Job::new(&settings, None)?, settings)?;
    run(startup.start(Arc::new(Vec::new()), None, true)?)
}

pub(crate) fn local(settings: &Settings, size: Rank) -> Result<Vec<Arc<Handle>>> {
    open_all(settings, size, None)?.into_iter().map(run).collect()
}

pub(crate) fn simulated(
    settings: &Settings,
    size: Rank,
    network: &Network,
) -> Result<Vec<Arc<Handle>>> {
    open_all(settings, size, Some(network))?.into_iter().map(run).collect()
}

/// Every rank of a world within this process.
fn open_all(
    settings: &Settings,
    size: Rank,
    network: Option<&Network>,
) -> Result<Vec<Arc<Handle>>> {
    let job = Job::new(settings, None)?;
    let settings = &with_heap_share(settings.clone(), || default_heap_limit(size as usize));
    let startups = (0..size).map(|rank| Startup::open(job, rank, size, settings.clone(), network));
    let startups = startups.collect::<Result<Vec<_>>>()?;
    let cards = Arc::new(startups.iter().map(Startup::card).collect::<Vec<_>>());
    let handles = startups.into_iter().map(|startup| startup.start(cards.clone(), None, true));
    let handles = handles.collect::<Result<Vec<_>>>()?;
    for handle in &handles {
        let others = handles.iter().filter(|other| other.rank != handle.rank);
        handle.siblings.get_or_init(|| others.map(|other| Arc::downgrade(&other.engine)).collect());
    }
    Ok(handles)
}
