//! [`Builder`] and [`Simulation`].

use std::error::Error;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rma_core::Rank;
use rma_core::error::{Result, invalid};
use rma_launch::MAX_RANKS;
use rma_sim::{Network, Plan};

use crate::bootstrap::Allgather;
use crate::progress::Handle;
use crate::settings::Choices;
use crate::{
    Encryption, Endpoint, Fit, LanePolicy, ProgressMode, ProgressPlace, Transport, World, bootstrap,
};

/// Settings for a [`World`] or an [`Endpoint`], from [`World::builder`] or [`Endpoint::builder`].
///
/// What is not set here comes from its `RMA_*` environment variable, and failing that has a
/// default. A bad value is an error when the world is made, and says what would be right.
///
/// ```
/// use rma_async::{ProgressMode, World};
///
/// let worlds = World::builder().progress_mode(ProgressMode::Interrupt).heap_limit(64 << 20).local(2)?;
/// # Ok::<(), rma_async::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    choices: Choices,
}

impl Builder {
    /// How ranks reach each other. `RMA_TRANSPORT`; by default [`Transport::Auto`].
    pub fn transport(mut self, transport: Transport) -> Self {
        self.choices.transport = Some(transport);
        self
    }

    /// Which TCP traffic is encrypted. `RMA_ENCRYPTION`; by default [`Encryption::Auto`].
    pub fn encryption(mut self, encryption: Encryption) -> Self {
        self.choices.encryption = Some(encryption);
        self
    }

    /// What the [address](crate::Listener::address) of each listener names, where clients reach it through NAT, a
    /// mapped port or a name: `HOST:PORT`, or `HOST` to keep the port. `RMA_ADVERTISE`; by default
    /// the address that is bound, or for a wildcard that of the [interface](Self::interface).
    pub fn advertise(mut self, place: impl Into<String>) -> Self {
        self.choices.advertised = Some(place.into());
        self
    }

    /// The ports at which the ranks of a job listen for TCP. Each rank of a host takes one. `RMA_PORTS`,
    /// such as `7000-7099`; by default the system picks them.
    pub fn ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.choices.ports = Some(ports);
        self
    }

    /// How the progress task waits. `RMA_PROGRESS_MODE`; by default [`ProgressMode::Adaptive`].
    pub fn progress_mode(mut self, mode: ProgressMode) -> Self {
        self.choices.mode = Some(mode);
        self
    }

    /// Where the progress task runs. `RMA_PROGRESS_PLACE`; by default [`ProgressPlace::Thread`].
    pub fn progress_place(mut self, place: ProgressPlace) -> Self {
        self.choices.place = Some(place);
        self
    }

    /// How long to poll before sleeping, at most an hour. `RMA_SPIN`; by default 200 µs.
    pub fn spin(mut self, time: Duration) -> Self {
        self.choices.spin = Some(time);
        self
    }

    /// The most that this rank's heap may hold, at least 64 KiB. `RMA_HEAP_LIMIT`; by default the
    /// ranks of a job that share a host or a cgroup have equal shares of half of its memory.
    pub fn heap_limit(mut self, bytes: usize) -> Self {
        self.choices.heap_limit = Some(bytes);
        self
    }

    /// The largest message that travels with its announcement, at most and by default 160 KiB.
    /// `RMA_EAGER_LIMIT`. Only TCP, libfabric's native `tcp` and a job's shared memory carry that much;
    /// elsewhere the limit is never above 16,304 bytes.
    pub fn eager_limit(mut self, bytes: usize) -> Self {
        self.choices.eager_limit = Some(bytes);
        self
    }

    /// The size from which a transfer over shared memory or tcp is copied in the background rather
    /// than at the call, from 1 byte to 1 GiB. `RMA_OFFLOAD_THRESHOLD`; by default 384 KiB.
    pub fn offload_threshold(mut self, bytes: usize) -> Self {
        self.choices.offload_threshold = Some(bytes);
        self
    }

    /// How many operations may be unfinished on one peer, in one lane, before new ones fail, from
    /// 1 to 2^30. Each message of a batch counts as 16 or more. `RMA_QUEUE_LIMIT`; by default 1,048,576.
    pub fn queue_limit(mut self, operations: usize) -> Self {
        self.choices.queue_limit = Some(operations);
        self
    }

    /// Whether small puts, gets, accumulates and atomics that queue behind others to the same peer
    /// share a message, and a small put in a window's epoch shares that of the epoch's end.
    /// `RMA_COALESCING`; by default they do.
    pub fn coalescing(mut self, is_on: bool) -> Self {
        self.choices.coalesces = Some(is_on);
        self
    }

    /// How threads share the fabric. `RMA_LANE_POLICY`; by default [`LanePolicy::Scalable`].
    pub fn lane_policy(mut self, policy: LanePolicy) -> Self {
        self.choices.lane_policy = Some(policy);
        self
    }

    /// The most lanes that are opened, from 1 to 128. `RMA_LANE_LIMIT`; by default 128 if they are
    /// dedicated, and otherwise 4, or the number of cores if that is less.
    pub fn lane_limit(mut self, lanes: usize) -> Self {
        self.choices.lane_limit = Some(lanes);
        self
    }

    /// The libfabric provider: `tcp`, `verbs`, `efa`, `cxi`, or a full name such as `tcp;ofi_rxm`.
    /// Naming one has [`Transport::Auto`] use libfabric between hosts, with or without RDMA hardware.
    /// `RMA_PROVIDER`; by default the best that is present.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.choices.fabric.provider = Some(name.into());
        self
    }

    /// Where other hosts reach this one: the name or address of a network interface, or a libfabric domain
    /// such as `mlx5_0`. With a list of up to eight, such as `ib0,ib1`, large transfers are striped over them.
    /// `RMA_INTERFACE`; by default the fastest and nearest RDMA device if there is one, and for
    /// sockets the interface with the default route, or loopback if the job is on one host.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.choices.fabric.interface = Some(name.into());
        self
    }

    /// The libfabric to load, should the job need one. `RMA_LIBFABRIC`; by default `libfabric.so.1`
    /// from the system's search path. Its code runs in this process, so name only a file that you trust.
    pub fn libfabric(mut self, file: impl Into<PathBuf>) -> Self {
        self.choices.fabric.library = Some(file.into());
        self
    }

    /// Ranks share memory only if they agree on this, and on their kernel, user and network
    /// namespace. `RMA_HOST_ID`; by default the host's name.
    pub fn host_id(mut self, id: impl Into<String>) -> Self {
        self.choices.host_id = Some(id.into());
        self
    }

    /// The time within which a peer on a silent or unreachable host is lost, from 2 s to 24 h. A peer
    /// that is only stopped or busy is never lost. It also bounds the handshake of a connection, and how
    /// long one that has been dropped waits for its peer.
    /// `RMA_PEER_TIMEOUT`; by default 10 s.
    pub fn peer_timeout(mut self, time: Duration) -> Self {
        self.choices.peer_timeout = Some(time);
        self
    }

    /// How remote allocations are placed. `RMA_FIT`; by default [`Fit::Next`].
    pub fn fit(mut self, fit: Fit) -> Self {
        self.choices.fit = Some(fit);
        self
    }

    /// The most of this rank's heap that one peer may hold through [`Peer::alloc`](crate::Peer::alloc).
    /// It also bounds the requests and replies that a [server](crate::service::Server) holds for that peer.
    /// `RMA_PEER_QUOTA`; by default all of it for a rank of the job, and an eighth for a connection.
    /// [`Peer::set_quota`](crate::Peer::set_quota) overrides it.
    pub fn peer_quota(mut self, bytes: usize) -> Self {
        self.choices.peer_quota = Some(bytes);
        self
    }

    /// How many clients may be connected at once, to all listeners together, from 1 to 1,048,576.
    /// `RMA_CONNECTION_LIMIT`; by default 1,024.
    pub fn connection_limit(mut self, connections: usize) -> Self {
        self.choices.connection_limit = Some(connections);
        self
    }

    /// The largest request or reply of a [service](crate::service), as encoded, from 1 byte to 1 GiB. The
    /// smaller of the two sides' limits holds. `RMA_CALL_LIMIT`; by default 16 MiB.
    pub fn call_limit(mut self, bytes: usize) -> Self {
        self.choices.call_limit = Some(bytes);
        self
    }

    /// How many calls of one client a [server](crate::service::Server) handles at once, from 1 to 1,048,576. That
    /// client's others wait their turn. `RMA_CALL_CONCURRENCY`; by default 16,384.
    pub fn call_concurrency(mut self, calls: usize) -> Self {
        self.choices.call_concurrency = Some(calls);
        self
    }

    /// Logs [what is pending](Endpoint::pending) once an operation has waited this long and nothing has moved
    /// meanwhile. That is a `tracing` warning, or goes to standard error if nothing takes those. A server that
    /// only waits for clients and calls is not stuck. `RMA_STALL_WARN`; at least 10 ms, or zero for never, which is the default.
    pub fn stall_warn(mut self, time: Duration) -> Self {
        self.choices.stall_warn = Some(time);
        self
    }

    /// An endpoint that is in no job, and reaches others by [`listen`](Endpoint::listen) and
    /// [`connect`](Endpoint::connect). It takes no notice of a launcher, and a process can have any number.
    ///
    /// # Errors
    ///
    /// If a setting is bad, or the system is at a limit.
    pub fn endpoint(self) -> Result<Endpoint> {
        bootstrap::alone(self.choices.resolve()?).map(|handle| Endpoint { handle })
    }

    /// Joins the job that `rma run`, `srun`, `mpiexec` or `mpirun` started, and waits for its other
    /// ranks to. Run alone, this is a world of one. A process can join once; one that also uses MPI
    /// calls [`init_with_allgather`](Self::init_with_allgather) instead.
    ///
    /// # Errors
    ///
    /// If a setting is bad, a rank exits without joining, the job needs libfabric and that is
    /// missing, or the process was started as one of many by a launcher that offers neither PMI-1
    /// nor PMIx.
    ///
    /// # Cancel safety
    ///
    /// Joining starts at the first poll. If the future is dropped after that, this rank still joins and
    /// is then lost to the others, and the process cannot join again.
    pub async fn init(self) -> Result<World> {
        bootstrap::join(self.choices.resolve()).await.map(World::new)
    }

    /// As [`init`](Self::init) under a launcher. Without one, this process becomes the launcher: it
    /// runs its own executable `ranks` times with the same arguments, as `rma run` would, and then
    /// exits with their status, **so the call returns only in the ranks**. Call it first in `main`.
    ///
    /// # Errors
    ///
    /// As for `init`, or if the ranks cannot be started.
    ///
    /// # Cancel safety
    ///
    /// In a rank, as for `init`. In the launcher, the ranks run on until they end or this process
    /// exits, and their status is lost.
    pub async fn init_or_spawn(self, ranks: usize) -> Result<World> {
        let settings = self.choices.resolve();
        if settings.is_ok() {
            bootstrap::spawn_unless_launched(rank_count(ranks)?).await?;
        }
        bootstrap::join(settings).await.map(World::new)
    }

    /// Makes a world of processes that can already reach each other, as through MPI. All `size` of
    /// them call this, each with its own `rank`, and it blocks until they have.
    ///
    /// `allgather(ours, all)` is called a few times, on this thread and only during this call. It
    /// must fill `all` with every rank's `ours` in the order of the ranks, as `MPI_Allgather` does.
    /// The bytes hold the job's secret.
    ///
    /// ```
    /// # let (rank, size) = (0, 1);
    /// # let mpi_allgather = |ours: &[u8], all: &mut [u8]| all.copy_from_slice(ours);
    /// let world = rma_async::World::builder().init_with_allgather(rank, size, |ours, all| {
    ///     mpi_allgather(ours, all);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `allgather` fails or misplaces the bytes, or if any rank has a bad setting or cannot open
    /// its transports; then every rank gets an error. A `rank` that is not below `size` is an error
    /// at once, with no call of `allgather`.
    pub fn init_with_allgather(
        self,
        rank: usize,
        size: usize,
        mut allgather: impl FnMut(&[u8], &mut [u8]) -> crate::Result<(), Box<dyn Error + Send + Sync>>,
    ) -> Result<World> {
        bootstrap::join_by_allgather(
            Allgather::new(rank, size, &mut allgather)?,
            self.choices.resolve(),
        )
        .map(World::new)
    }

    /// Every rank of a world within this process, in order, over the real shared-memory transport,
    /// or over loopback with [`Transport::Tcp`] or [`Transport::Fabric`].
    ///
    /// # Errors
    ///
    /// If a setting is bad, `ranks` is not from 1 to 4,096, or the system is at a limit.
    pub fn local(self, ranks: usize) -> Result<Vec<World>> {
        bootstrap::local(&self.choices.resolve()?, rank_count(ranks)?).map(worlds)
    }

    /// Every rank of a world within this process, in order, on a simulated network.
    ///
    /// Unless a [`progress_place`](Self::progress_place) is set here, there are no threads: a future
    /// that has to wait moves all ranks along. Drive them from one thread, and a seed replays exactly.
    /// An access to mapped memory, such as a rank's own, never waits. A loop of those moves the ranks along too,
    /// but lets no other future run unless it yields.
    ///
    /// # Errors
    ///
    /// As for [`local`](Self::local), or if the simulation kills a rank that does not exist.
    pub fn simulated(mut self, ranks: usize, simulation: Simulation) -> Result<Vec<World>> {
        self.choices.place.get_or_insert(ProgressPlace::Manual);
        if let Some((rank, _)) = simulation.kills.iter().find(|&&(rank, _)| rank >= ranks) {
            return Err(invalid(format!(
                "the simulation kills rank {rank}, but the world has {ranks} ranks"
            )));
        }
        let kills = simulation.kills.iter().map(|&(rank, posts)| (rank as Rank, posts)).collect();
        let plan = Plan {
            seed: simulation.seed,
            mapped: simulation.mapped,
            frames_only: simulation.frames_only,
            kills,
        };
        let (settings, ranks) = (self.choices.resolve()?, rank_count(ranks)?);
        bootstrap::simulated(&settings, ranks, &Network::new(ranks, &plan)).map(worlds)
    }
}

fn worlds(handles: Vec<Arc<Handle>>) -> Vec<World> {
    handles.into_iter().map(World::new).collect()
}

fn rank_count(ranks: usize) -> Result<Rank> {
    let count = Rank::try_from(ranks).ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| {
        invalid(format!("a world on one host has from 1 to {MAX_RANKS} ranks, not {ranks}"))
    })
}

/// A network for [`Builder::simulated`] that does all that a real one may: it completes late,
/// reorders, tears transfers, pushes back, and kills ranks.
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    seed: u64,
    mapped: bool,
    frames_only: bool,
    kills: Vec<(usize, u64)>,
}

impl Simulation {
    /// The network that `seed` gives.
    pub fn new(seed: u64) -> Self {
        Self { seed, mapped: false, frames_only: false, kills: Vec::new() }
    }

    /// Whether ranks map each other's memory, as on one host. By default they do not, as across hosts.
    pub fn mapped(mut self, mapped: bool) -> Self {
        self.mapped = mapped;
        self
    }

    /// Whether a network that does not map memory has no RDMA either, so that all data travels in messages.
    /// By default it has RDMA.
    pub fn frames_only(mut self, frames_only: bool) -> Self {
        self.frames_only = frames_only;
        self
    }

    /// Kills `rank` once it has posted `posts` frames and transfers to the network.
    pub fn kill(mut self, rank: usize, posts: u64) -> Self {
        self.kills.push((rank, posts));
        self
    }
}
