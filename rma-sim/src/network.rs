//! The state that all simulated endpoints share, and its schedule.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rma_core::control::ControlSegment;
use rma_core::error::{Error, lost};
use rma_core::memory::{Flag, Memory};
use rma_core::transport::{Event, Mappable};
use rma_core::{Rank, lane};

use crate::piece::{Piece, Place};
use crate::random::Random;

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    /// Whether peers map each other's memory, as on one host.
    pub mapped: bool,
    /// Whether peers that do not map each other have no RDMA either.
    pub frames_only: bool,
    /// Ranks to kill, each once it has posted that many frames and transfers.
    pub kills: Vec<(Rank, u64)>,
}

#[derive(Clone)]
pub struct Network(Arc<Mutex<Net>>);

impl Network {
    pub fn new(size: Rank, plan: &Plan) -> Self {
        let fuse = |rank| plan.kills.iter().filter(|kill| kill.0 == rank).map(|kill| kill.1).min();
        Self(Arc::new(Mutex::new(Net {
            random: Random(plan.seed),
            mapped: plan.mapped,
            has_rdma: !plan.mapped && !plan.frames_only,
            has_long_frames: !plan.mapped && plan.seed % 4 == 3,
            nodes: (0..size)
                .map(|rank| (rank, Node { fuse: fuse(rank), ..Node::default() }))
                .collect(),
            size,
            ..Net::default()
        })))
    }

    pub fn is_mapped(&self) -> bool {
        self.lock().mapped
    }

    /// Replaces each frame `from` one rank `to` another by those that `tamper` makes of it.
    pub fn tamper(
        &self,
        from: Rank,
        to: Rank,
        tamper: impl FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send + 'static,
    ) {
        self.lock().tampers.insert((from, to), Box::new(tamper));
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Net> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub(crate) struct Node {
    pub(crate) control: Option<ControlSegment>,
    pub(crate) inbox: VecDeque<Arrival>,
    /// Peers that this node may post to.
    pub(crate) open: BTreeSet<Rank>,
    /// Peers that this node hears no more from.
    pub(crate) deaf_to: BTreeSet<Rank>,
    /// Frames and transfers that this node has on their way.
    pub(crate) in_flight: usize,
    pub(crate) down: bool,
    /// Posts left until this node is killed.
    fuse: Option<u64>,
}

pub(crate) enum Arrival {
    Event(Event),
    Frame(Rank, Vec<u8>),
}

pub(crate) struct Registration {
    pub(crate) owner: Rank,
    pub(crate) user: Rank,
    pub(crate) start: Place,
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) writable: bool,
}

/// Something that will happen at a later time, on the way `from` one node `to` another.
pub(crate) enum Happening {
    Connected,
    Frame(Vec<u8>),
    Piece(Piece),
    Completed { id: usize, is_read: bool },
    Lost { why: &'static str, silent: bool },
}

type Tamper = Box<dyn FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send>;

#[derive(Default)]
pub(crate) struct Net {
    pub(crate) random: Random,
    pub(crate) mapped: bool,
    pub(crate) has_rdma: bool,
    pub(crate) has_long_frames: bool,
    /// The ranks, and their lanes.
    nodes: BTreeMap<Rank, Node>,
    size: Rank,
    pub(crate) dialled: BTreeSet<(Rank, Rank)>,
    /// The flag by which the first rank cuts the second off, if they map each other.
    cuts: BTreeMap<(Rank, Rank), Flag>,
    pub(crate) registrations: BTreeMap<u64, Registration>,
    /// By giver, receiver and key.
    pub(crate) gifts: BTreeMap<(Rank, Rank, u32), Arc<dyn Memory>>,
    pub(crate) tampers: BTreeMap<(Rank, Rank), Tamper>,
    now: u64,
    serial: u64,
    /// By time, then by order of scheduling.
    schedule: BTreeMap<(u64, u64), (Rank, Rank, Happening)>,
}

/// Most things take a few polls, and some take this many.
pub(crate) const LONGEST_DELAY: u64 = 200;

impl Net {
    pub(crate) fn node(&mut self, rank: Rank) -> &mut Node {
        self.nodes.entry(rank).or_default()
    }

    pub(crate) fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn delay(&mut self) -> u64 {
        let longest = if self.random.one_in(8) { LONGEST_DELAY } else { 12 };
        1 + self.random.below(longest)
    }

    pub(crate) fn after(&mut self, delay: u64, from: Rank, to: Rank, happening: Happening) {
        let key = (self.now + delay, self.serial());
        self.schedule.insert(key, (from, to, happening));
    }

    pub(crate) fn soon(&mut self, from: Rank, to: Rank, happening: Happening) {
        let delay = self.delay();
        self.after(delay, from, to, happening);
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.schedule.is_empty()
    }

    pub(crate) fn tick(&mut self) {
        self.now += 1;
        while let Some(entry) =
            self.schedule.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            let (from, to, happening) = entry.remove();
            self.happen(from, to, happening);
        }
    }

    fn happen(&mut self, from: Rank, to: Rank, happening: Happening) {
        let hears = !self.node(to).down && !self.node(to).deaf_to.contains(&from);
        match happening {
            // As a NIC does, it goes on whether or not the peer has been cut off.
            Happening::Piece(piece) => piece.land(),
            Happening::Completed { id, is_read } => {
                self.node(from).in_flight -= 1;
                // Transfers to a peer that is gone may never complete.
                if !self.node(to).down || self.random.one_in(2) {
                    // One that has gone, or has cut us off, may have retired what was read.
                    let far = self.node(to);
                    let is_void =
                        is_read && (far.down || far.deaf_to.contains(&lane::rank_of(from)));
                    let result = if is_void { Err(lost(to, "it disconnected")) } else { Ok(()) };
                    self.node(from)
                        .inbox
                        .push_back(Arrival::Event(Event::Completed { id, result }));
                }
            }
            Happening::Frame(bytes) => {
                self.node(from).in_flight -= 1;
                if hears {
                    self.introduce(from, to);
                    self.node(to).inbox.push_back(Arrival::Frame(from, bytes));
                }
            }
            Happening::Connected if hears => self.introduce(from, to),
            Happening::Lost { why, silent } if hears => {
                let node = self.node(to);
                node.deaf_to.insert(from);
                node.open.remove(&from);
                node.inbox.push_back(Arrival::Event(Event::Lost {
                    peer: from,
                    error: lost(from, why),
                    silent,
                }));
            }
            Happening::Connected | Happening::Lost { .. } => {}
        }
    }

    fn introduce(&mut self, peer: Rank, to: Rank) {
        if self.node(to).open.insert(peer) {
            let control = self.node(peer).control.clone().filter(|_| self.mapped);
            let mut cut = |from, to| self.cuts.entry((from, to)).or_default().clone();
            let mappable = control.map(|control| {
                Box::new(Mappable { control, we_cut: cut(to, peer), they_cut: cut(peer, to) })
            });
            self.node(to).inbox.push_back(Arrival::Event(Event::Connected { peer, mappable }));
        }
    }

    /// Counts a post against the rank's fuse, and kills the rank if that was its last.
    pub(crate) fn burn_fuse(&mut self, poster: Rank) {
        let rank = lane::rank_of(poster);
        match &mut self.node(rank).fuse {
            Some(0) => {}
            Some(left) => return *left -= 1,
            None => return,
        }
        const WHY: &str = "the simulation killed it";
        let lanes = self.nodes.keys().copied().filter(|&id| lane::rank_of(id) == rank);
        lanes.collect::<Vec<_>>().into_iter().for_each(|id| self.take_down(id));
        let error: Error = lost(rank, WHY);
        for (id, node) in &mut self.nodes {
            if lane::rank_of(*id) == rank {
                node.inbox = [Arrival::Event(Event::Failed(error.clone()))].into();
            }
        }
        // As under a launcher, even those that never talked to it are told.
        for peer in (0..self.size).filter(|&peer| peer != rank) {
            self.soon(rank, peer, Happening::Lost { why: WHY, silent: !self.mapped });
        }
    }

    /// Stops a node for good. Its transfers stop where they are, and some of its frames are lost.
    pub(crate) fn take_down(&mut self, rank: Rank) {
        let node = self.node(rank);
        (node.down, node.fuse) = (true, None);
        node.open.clear();
        let Self { schedule, random, .. } = self;
        schedule.retain(|_, (from, _, happening)| match happening {
            Happening::Piece(_) | Happening::Completed { .. } => *from != rank,
            Happening::Frame(_) => *from != rank || random.one_in(2),
            _ => true,
        });
    }

    pub(crate) fn peers_of(&self, rank: Rank) -> Vec<Rank> {
        let other = |&(a, b): &(Rank, Rank)| (a == rank).then_some(b).or((b == rank).then_some(a));
        self.dialled.iter().filter_map(other).collect()
    }
}
