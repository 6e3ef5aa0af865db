//! What every service builds on: the operation table, the links and their routes, flushes, deferred
//! errors, and the work that waits until the current handler has returned.
//!
//! This layer knows no protocol. It reaches the layers above it only by queueing an [`Upcall`].

mod clock;
mod counts;
mod deferred;
mod directory;
mod express;
mod link;
mod loopback;
mod loss;
mod mail;
mod op;
mod outbox;
mod pending;
mod routes;
mod upcall;
mod waits;

use std::collections::VecDeque;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::control::{self, ControlSegment};
use rma_core::error::{Error, Result};
use rma_core::flush::Flushes;
use rma_core::group::Group;
use rma_core::lane::MOST_RANKS;
use rma_core::memory::Flag;
use rma_core::ops::{OpId, Ops};
use rma_core::transport::{Event, MAX_FRAME, Mappable};
use rma_shm::SharedWords;
use slab::Slab;

pub(crate) use clock::{Moment, call_clock};
pub(crate) use counts::Counts;
#[cfg(feature = "metrics")]
pub(crate) use counts::Reading;
pub use counts::{ByteCounts, CallCounts, PeerAddress};
pub(crate) use deferred::{DeferredErrors, Errors, Reports};
pub(crate) use directory::{Directory, Way};
pub(crate) use express::Spin;
pub(crate) use link::{Connection, Link, LinkId, Links, PerLink, Status};
pub(crate) use loss::{Exit, Loss};
pub(crate) use mail::{BlockUse, Mail, Order, Report};
pub(crate) use op::{Handler, Op, Part, Service};
pub(crate) use outbox::{Busy, is_local, refusal, result_of};
pub(crate) use pending::{ANSWER, EARLIER_OPERATIONS, TRANSPORT};
pub use pending::{OperationKind, Pending};
pub(crate) use routes::{Carrier, Route, Routes};
pub(crate) use upcall::{After, Kick, Upcall};
pub(crate) use waits::{Composite, FlushOf};

use crate::memory::{Heap, Neighbour};
use crate::settings::Settings;

/// The phases of a close, in order. The driver moves through them, and services only read them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Closing {
    /// Our lanes, one-sided operations and lock releases are ending.
    Flushing,
    /// Peers are told, our messages are being received or refused, and our collectives are ending.
    Draining,
    /// This rank is in the last barrier.
    Meeting,
    /// The last barrier has failed, so this rank waits for the sweeps instead.
    Lingering,
    /// Our last frames are going out.
    Parting,
    /// Every link is being ended.
    Stopping,
}

/// What a lane needs to know about the endpoint that it belongs to.
#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) rank: Rank,
    pub(crate) size: Rank,
    /// How many consecutive ranks share the first host.
    pub(crate) per_host: Rank,
    /// Zero for the first lane.
    pub(crate) lane: usize,
    /// Names the job in tokens.
    pub(crate) incarnation: u64,
    pub(crate) settings: Settings,
    pub(crate) heap: Arc<Heap>,
    pub(crate) deferred: Arc<DeferredErrors>,
}

impl Identity {
    pub(crate) fn job(&self) -> Arc<Group> {
        Arc::new(Group::whole(self.rank, self.size).on_hosts(self.per_host))
    }
}

pub(crate) struct Base {
    pub(crate) rank: Rank,
    pub(crate) size: Rank,
    pub(crate) lane: usize,
    /// The first lane counts the others: those opened, and those not yet down.
    pub(crate) other_lanes: usize,
    pub(crate) live_lanes: usize,
    incarnation: u64,
    pub(crate) settings: Settings,
    pub(crate) heap: Arc<Heap>,
    pub(crate) control: ControlSegment,
    pub(crate) links: Links,
    /// Where transports put the frame that they deliver.
    pub(crate) frame: Box<[u8]>,
    /// The sender of the latest frame.
    pub(crate) last_sender: Rank,
    pub(crate) ops: Ops<Op>,
    composites: Slab<Composite>,
    flushes: Flushes<OpId>,
    /// The same for the operations that barriers wait for.
    dropped: Flushes<OpId>,
    /// The peers whose links [have signals](Link::has_signals).
    signalled: Vec<Rank>,
    pub(crate) deferred: Arc<DeferredErrors>,
    pub(crate) closing: Option<Closing>,
    /// Why new operations fail, once they do.
    pub(crate) refusal: Option<Error>,
    /// Set when the driver has something to do before the lock is released.
    pub(crate) needs_drain: bool,
    upcalls: VecDeque<Upcall>,
    /// Peers with something new to transmit, and peers to retry at the next poll.
    dirty: Vec<Rank>,
    blocked: Vec<Rank>,
    pub(crate) after: After,
    /// A transport has moved bytes without an event since the spinner last asked.
    pub(crate) has_traffic: bool,
    /// The last drain may have left frames of this rank to itself.
    pub(crate) has_own_frames: bool,
    /// Counters for diagnosis.
    pub(crate) credit_waits: u64,
    pub(crate) pieces_done: u64,
    pub(crate) forgotten: counts::Forgotten,
}

impl Base {
    pub(crate) fn new(identity: Identity, control: ControlSegment, routes: Routes) -> Self {
        let Identity { rank, size, lane, incarnation, settings, heap, deferred, .. } = identity;
        let mut base = Self {
            rank,
            size,
            lane,
            other_lanes: 0,
            live_lanes: 0,
            incarnation,
            settings,
            heap,
            control: control.clone(),
            links: Links::new(routes),
            frame: vec![0; MAX_FRAME].into(),
            last_sender: rank,
            ops: Ops::of_lane(lane),
            composites: Slab::new(),
            flushes: Flushes::default(),
            dropped: Flushes::default(),
            signalled: Vec::new(),
            deferred,
            closing: None,
            refusal: None,
            needs_drain: false,
            // The first upcall may come late, and should not allocate.
            upcalls: VecDeque::with_capacity(4),
            dirty: Vec::new(),
            blocked: Vec::new(),
            after: After::default(),
            has_traffic: false,
            has_own_frames: false,
            credit_waits: 0,
            pieces_done: 0,
            forgotten: Default::default(),
        };
        let cut = Flag::default();
        base.on_connected(
            rank,
            Route::LOOPBACK,
            Some(Mappable { control, we_cut: cut.clone(), they_cut: cut }),
        );
        base
    }

    pub(crate) fn is_down(&self) -> bool {
        self.links.routes.is_closed()
    }

    /// Fails once this rank has begun to close.
    #[inline]
    pub(crate) fn check_running(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    /// Whether this rank has told its peers, or is about to, that it will release no more locks.
    #[inline]
    pub(crate) fn has_flushed(&self) -> bool {
        self.refusal.is_some() && self.closing != Some(Closing::Flushing)
    }

    /// Whether `peer` is the other end of a connection, and so is not in the job.
    #[inline]
    pub(crate) fn is_outsider(&self, peer: Rank) -> bool {
        (self.size..MOST_RANKS).contains(&peer)
    }

    pub(crate) fn trust(&mut self, peer: Rank) {
        if let Some(Link { connection: Some(connection), .. }) = self.links.get_mut(peer) {
            connection.is_trusted = true;
        }
    }

    /// Whether `peer` has keys for RDMA, and may use them in ways that this library would not.
    pub(crate) fn may_misuse_keys(&mut self, peer: Rank) -> bool {
        self.links.connection(peer).is_some_and(|it| !it.is_trusted)
            && !self.links.ends_all_access(self.id(peer))
    }

    /// The number in the tokens of `rank` that tells them from those of other ranks and runs.
    pub(crate) fn incarnation_of(&self, rank: Rank) -> u64 {
        self.links
            .connection(rank)
            .map_or(self.incarnation.wrapping_add(rank.into()), |it| it.incarnation)
    }

    pub(crate) fn poll_loopback(&mut self) -> Option<Event> {
        self.links.routes.get(Route::LOOPBACK)?.poll(&mut self.frame, None)
    }

    /// Applies `refuse` to each mapped peer, so that accesses which would skip the engine come to it instead.
    pub(crate) fn refuse_inline(&self, refuse: fn(&Neighbour)) {
        self.links.iter().filter_map(|link| link.neighbour.as_deref()).for_each(refuse);
    }

    /// A number that changes whenever a frame comes or a transfer moves on.
    pub(crate) fn motion(&self) -> u64 {
        let of_link = |link: &Link| u64::from(link.order.due()) + self.links.streamed(link);
        self.pieces_done + self.links.iter().map(of_link).sum::<u64>()
    }
}

/// Makes the control segment of a new endpoint.
pub(crate) fn new_control() -> Result<(SharedWords, ControlSegment)> {
    let memory = SharedWords::create("rma-control", control::BYTES, control::generations_end(0))?;
    let control = ControlSegment::new(memory.words());
    Ok((memory, control))
}
