//! The engine: every protocol, written once above the transports.
//!
//! Each lane is one [`State`] behind one lock. Each file adds the methods for one protocol. They
//! never block, let no clock decide anything but speed, and leave whatever must not happen under the
//! lock (waking, freeing, long copies) to [`Guard`] and to chores.

mod atomics;
mod attach;
mod batches;

mod carried;
mod chores;
mod close;
mod connections;
mod contexts;
mod deferred;
mod departures;
mod dispatch;
mod exchange;
mod express;
mod flush;
mod fork;
mod guests;
mod handle;
mod hangups;
mod inspect;
mod joints;
mod lanes;
mod lessee;
mod lessor;
mod link;
mod lock;
mod loopback;
mod loss;
mod mail;
mod moves;
pub(crate) mod mutex;
mod notify;
mod op;
mod outbox;
mod packing;
mod pipes;
mod receive;
mod regions;
mod send;

mod transfers;
mod unpacker;
mod unpacking;
mod wants;
mod watch;
mod windows;
mod worlds;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use rma_core::Rank;
use rma_core::control::ControlSegment;
use rma_core::error::{Error, Result};
use rma_core::flush::Flushes;
use rma_core::group::Group;
use rma_core::memory::Flag;
use rma_core::ops::{OpId, Ops};
use rma_core::ranks::RankMap;
use rma_core::transport::Mappable;
use rma_core::transport::{MAX_FRAME, Transport, Usage};
use rma_shm::SharedWords;

pub(crate) use attach::Attachment;
pub(crate) use batches::{Load, SharedLoad};
pub(crate) use connections::{Introduction, ListenerId};
pub(crate) use exchange::Buffers;
pub(crate) use express::Arrival;
pub(crate) use handle::Handle;
pub(crate) use lanes::Opener;
pub(crate) use lessee::{BlockUse, Placement};
pub(crate) use lock::{Engine, Guard, Kick, Parts};
pub(crate) use loss::Exit;
pub(crate) use moves::Plan;
pub(crate) use op::{Found, Outcome, Prize};
pub(crate) use pipes::{Opened, PipeId, Side};
pub(crate) use receive::Shape;
pub(crate) use transfers::Site;
#[cfg(any(test, fuzzing))]
pub(crate) use unpacker::Unpacker;
pub(crate) use windows::{Begun, Ending, Grant, OWN_EPOCH, Request};

use crate::memory::Heap;
use crate::progress::Turns;
use crate::settings::Settings;

/// The indices of the transport to oneself, and of the one to everybody else.
const LOOPBACK: usize = 0;
const NETWORK: usize = 1;

pub(crate) struct State {
    rank: Rank,
    size: Rank,
    /// Which lane this is. The first counts the others: those opened, and those not yet down.
    lane: usize,
    other_lanes: usize,
    live_lanes: usize,
    /// The thread that started the latest one-sided operation.
    last_thread: usize,
    incarnation: u64,
    settings: Settings,
    heap: Arc<Heap>,
    /// Empty once the endpoint is down. Declared before `moves`, whose memory they may be using.
    transports: Vec<Box<dyn Transport>>,
    /// Where transports put the frame that they deliver.
    frame: Box<[u8]>,
    /// Who sent the latest frame, and so is the best guess for the next.
    last_sender: Rank,
    links: RankMap<Box<link::Link>>,
    /// Peers whose outboxes have something new, and peers whose transport was busy.
    stirred: Vec<Rank>,
    blocked: Vec<Rank>,

    /// Peers whose packets wait for a stripe lock.
    stalled: Vec<Rank>,
    rumours: loss::Rumours,
    /// How many of the links are to the lanes of peers.
    guests: usize,
    spares: packing::Spares,
    /// Counts, for diagnosis.
    pub(crate) credit_waits: u64,
    pieces_done: u64,

    pub(crate) ops: Ops<op::Op>,
    ended_parts: VecDeque<(op::Op, Result<()>)>,
    pub(crate) turns: Turns,
    flushes: Flushes<OpId>,
    /// The same for the operations that barriers wait for.
    dropped: Flushes<OpId>,
    deferred: Arc<deferred::DeferredErrors>,
    inbox: receive::Inbox,
    crowded: [wants::Crowded; 2],
    notices: notify::Notices,
    moves: moves::Moves,
    chores: chores::Chores,
    regions: regions::Regions,
    blocks: slab::Slab<lessee::Block>,
    contexts: contexts::Contexts,
    worlds: worlds::Worlds,
    windows: windows::Windows,
    watch: watch::Watch,
    outside: connections::Outside,
    shortage: lessor::Shortage,
    idle_check: lessee::IdleCheck,
    closing: Option<close::Closing>,
    /// Why new operations fail, once they do.
    refusal: Option<Error>,
    /// What `close` answers once the endpoint is down.
    outcome: Result<()>,
    /// Taken when it is told that we have left.
    launcher: Option<Arc<rma_launch::Member>>,
    after: lock::After,
}

impl State {
    fn new(
        parts: Parts,
        lane: usize,
        heap: Arc<Heap>,
        deferred: Arc<deferred::DeferredErrors>,
        kick: Waker,
    ) -> Result<Self> {
        let Parts { rank, size, incarnation, settings, control, transport, launcher, .. } = parts;
        let loopback = Box::new(loopback::Loopback::new(rank));
        let job = Arc::new(Group::whole(rank, size));
        let mut state = Self {
            rank,
            size,
            lane,
            other_lanes: 0,
            live_lanes: 0,
            last_thread: 0,
            incarnation,
            settings,
            heap,
            transports: vec![loopback, transport],
            frame: vec![0; MAX_FRAME].into(),
            last_sender: rank,
            links: RankMap::default(),
            stirred: Vec::new(),
            blocked: Vec::new(),

            stalled: Vec::new(),
            rumours: loss::Rumours::default(),
            guests: 0,
            spares: packing::Spares::default(),
            credit_waits: 0,
            pieces_done: 0,
            ops: Ops::of_lane(lane),
            ended_parts: VecDeque::new(),
            turns: Turns::default(),
            flushes: Flushes::default(),
            dropped: Flushes::default(),
            deferred,
            inbox: receive::Inbox::default(),
            crowded: Default::default(),
            notices: notify::Notices::default(),
            moves: moves::Moves::default(),
            chores: chores::Chores::default(),
            regions: regions::Regions::new(control),
            blocks: slab::Slab::new(),
            contexts: contexts::Contexts::new(parts.context, &job),
            worlds: worlds::Worlds::new(parts.context, job),
            windows: windows::Windows::default(),
            watch: watch::Watch::new(parts.hears_of_deaths),
            outside: connections::Outside::default(),
            shortage: lessor::Shortage::new(kick),
            idle_check: lessee::IdleCheck::new(!parts.is_simulated),
            closing: None,
            refusal: None,
            outcome: Ok(()),
            launcher,
            after: lock::After::default(),
        };
        state.connect(rank)?;
        let (control, cut) = (state.regions.control().clone(), Flag::default());
        state.on_connected(rank, Some(Mappable { control, we_cut: cut.clone(), they_cut: cut }));
        Ok(state)
    }

    pub(crate) fn count(&self, usage: &mut Usage) {
        self.transports.iter().for_each(|transport| transport.count(usage));
        // The control segment.
        usage.fds += 1;
        usage.bytes += self.regions.backed_bytes();
    }

    pub(crate) fn is_down(&self) -> bool {
        self.transports.is_empty()
    }
}

/// Makes the control segment of a new endpoint.
pub(crate) fn new_control() -> Result<(SharedWords, ControlSegment)> {
    let memory = SharedWords::create(
        "rma-control",
        rma_core::control::BYTES,
        rma_core::control::generations_end(0),
    )?;
    let control = ControlSegment::new(memory.words());
    Ok((memory, control))
}
