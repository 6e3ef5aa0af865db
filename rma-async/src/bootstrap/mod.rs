//! Turns settings into a world: finds the other ranks, opens the transports, starts progress.

mod launchers;

use std::sync::Arc;

use async_trait::async_trait;
use rma_core::Rank;
use rma_core::board::Board;
use rma_core::error::{Cause, Error, Result};
use rma_core::transport::Transport;
use rma_launch::Member;
use rma_shm::{Identity, ShmTransport};
use rma_sim::{Network, Plan, SimTransport};

pub(crate) use launchers::spawn_unless_launched;

use crate::engine::{Engine, Handle, Parts, new_board};
use crate::settings::{self, Settings};
use crate::{World, progress};

/// What a launcher offers: who we are, and a key-value store whose puts a barrier publishes.
#[async_trait]
trait Bootstrap: Send + Sync {
    fn rank(&self) -> Rank;
    fn size(&self) -> Rank;
    async fn put(&self, key: &'static str, value: Vec<u8>) -> Result<()>;
    async fn get(&self, key: &'static str) -> Result<Vec<u8>>;
    async fn barrier(&self) -> Result<()>;
}

fn failure(why: impl ToString) -> Error {
    Cause::Bootstrap(why.to_string()).into()
}

/// What all the ranks of one job share, and nobody else knows.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct JobKey {
    name: [u8; 16],
    secret: [u8; 32],
    incarnation: u64,
}

impl JobKey {
    fn random() -> Result<Self> {
        let mut key: Self = bytemuck::Zeroable::zeroed();
        getrandom::fill(bytemuck::bytes_of_mut(&mut key))
            .map_err(|error| failure(format!("no randomness: {error}")))?;
        Ok(key)
    }
}

/// One rank's place in a job.
struct Seat {
    key: JobKey,
    rank: Rank,
    size: Rank,
    launcher: Option<Arc<Member>>,
}

impl Seat {
    fn open(self, settings: Settings, network: Option<&Network>) -> Result<Arc<Handle>> {
        let Self { key, rank, size, launcher } = self;
        let (memory, board): (_, Board) = new_board()?;
        let transport: Box<dyn Transport> = match network {
            Some(network) => Box::new(SimTransport::new(network, rank, board)),
            None => {
                check_transport(&settings)?;
                let identity =
                    Identity { job: u128::from_le_bytes(key.name), secret: key.secret, rank, size };
                Box::new(ShmTransport::new(identity, board)?)
            }
        };
        let (incarnation, is_simulated) = (key.incarnation, network.is_some());
        let parts = Parts {
            rank,
            size,
            incarnation,
            settings,
            board: memory,
            transport,
            launcher,
            is_simulated,
        };
        tracing::debug!(rank, size, ?settings, "endpoint open");
        Engine::start(parts)
    }
}

fn check_transport(settings: &Settings) -> Result<()> {
    if settings.transport == settings::Transport::Fabric {
        return Err(failure(
            "this version has no fabric transport; set RMA_TRANSPORT to auto or shm",
        ));
    }
    Ok(())
}

fn run(handle: Arc<Handle>) -> Result<World> {
    progress::start(&handle.0).map(|()| World::new(handle))
}

pub(crate) async fn join(settings: Settings) -> Result<World> {
    match launchers::find()? {
        Some(member) => join_through(&member, Some(member.clone()), settings).await,
        None => Ok(local(settings, 1)?.remove(0)),
    }
}

async fn join_through(
    bootstrap: &dyn Bootstrap,
    launcher: Option<Arc<Member>>,
    settings: Settings,
) -> Result<World> {
    const KEY: &str = "rma-job";
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    if rank == 0 {
        bootstrap.put(KEY, bytemuck::bytes_of(&JobKey::random()?).to_vec()).await?;
    }
    bootstrap.barrier().await?;
    let key = bytemuck::try_pod_read_unaligned(&bootstrap.get(KEY).await?);
    let key = key.map_err(|_| failure("rank 0 runs another version of this library"))?;
    let handle = Seat { key, rank, size, launcher }.open(settings, None)?;
    // Nobody dials until everybody listens.
    bootstrap.barrier().await?;
    run(handle)
}

pub(crate) fn local(settings: Settings, size: Rank) -> Result<Vec<World>> {
    in_process(settings, size, None)
}

pub(crate) fn simulated(settings: Settings, size: Rank, plan: &Plan) -> Result<Vec<World>> {
    in_process(settings, size, Some(&Network::new(size, plan)))
}

fn in_process(settings: Settings, size: Rank, network: Option<&Network>) -> Result<Vec<World>> {
    let key = JobKey::random()?;
    let open = |rank| Seat { key, rank, size, launcher: None }.open(settings, network);
    let handles = (0..size).map(open).collect::<Result<Vec<_>>>()?;
    for handle in &handles {
        let others = handles.iter().filter(|other| other.rank != handle.rank);
        handle.siblings.get_or_init(|| others.map(|other| Arc::downgrade(&other.0)).collect());
    }
    handles.into_iter().map(run).collect()
}
