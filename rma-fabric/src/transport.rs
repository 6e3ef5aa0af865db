//! The [`Transport`] over the ports of its rails and a set of links.

mod adopting;
mod auditing;
mod family;
mod hosts;
mod joining;
mod opening;
mod parting;
mod paths;
mod rounds;
#[cfg(test)]
mod tests;
mod traffic;

use std::collections::{BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::error::{Result, lost};
use rma_core::memory::Extent;
use rma_core::ranks::RankMap;
use rma_core::transport::{
    Direction, Event, Landing, Locator, Post, Rdma, SHORT_FRAME, Sleep, Terms, Transfer, Transport,
    Usage,
};
use rma_core::{Rank, lane};
use rma_fork::CloseOnFork;
use rma_net::Seat;
use rma_net::bell::{self, Bell};

pub use family::Family;
use hosts::Hosts;
pub(crate) use paths::Path;
pub(crate) use rounds::Round;

use crate::control::{Door, Greeting, Membership, Record};
use crate::ear::Ear;
use crate::link::{Link, Phase};
use crate::ofi::{Kind, Port, Rails};

/// A transfer is cut into pieces of at most this, so that small ones can go between them.
const LARGEST_PIECE: usize = 4 << 20;
/// The same with several rails, each of which should get some pieces of a transfer of a few MiB.
const STRIPE: usize = 512 << 10;
/// No completion marks the end of the provider's connecting, so a refused post is retried on a timer.
const RETRY: Duration = Duration::from_millis(1);
/// With no wait fd the queue is read on a timer, which slows down while nothing happens.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(4);
/// cxi's manual says that its wait fd can miss an event.
const CXI_NAP: Duration = Duration::from_millis(10);

pub struct FabricTransport {
    name: String,
    /// Taken only by `drop`, to be leaked.
    rails: Option<Rails>,
    /// The name of each rail.
    devices: Vec<String>,
    seat: Option<Seat>,
    membership: Membership,
    family: Arc<Family>,
    /// A lane has none, since it only dials.
    door: Option<Door>,
    has_own_domain: bool,
    bell: Bell,
    is_software: bool,
    ear: Ear,
    greeting: Greeting,
    further_greetings: Vec<Greeting>,
    hosts: Hosts,
    links: RankMap<Box<Link>>,
    peers: Vec<Rank>,
    /// Until a link has a route, there is nothing to poll the provider for.
    is_in_use: bool,
    /// A link has gone with no assurance that its peer will send no more.
    has_loose_ends: bool,
    /// Links that owe a probe or are parting, which are retried whenever the queue is empty.
    to_retry: BTreeSet<Rank>,
    /// A peer's first frame, while the engine is told of the link.
    held: Option<(Rank, Vec<u8>)>,
    events: VecDeque<Event>,
    completions: u64,
    /// The provider has refused a post since the last `arm`, and that `arm` set a timer for an earlier one.
    is_refused: bool,
    is_retrying: bool,
    nap: Duration,
}

impl FabricTransport {
    /// What peers need to reach us.
    pub fn address(&self) -> SocketAddr {
        self.greeting.door()
    }

    /// What a peer must have too: the provider, and its protocol, version and kind of address.
    pub fn dialect(&self) -> (String, [u32; 3]) {
        (self.greeting.provider(), self.greeting.protocol)
    }

    pub fn family(&self) -> &Arc<Family> {
        &self.family
    }

    #[inline]
    fn rails(&mut self) -> &mut Rails {
        self.rails.as_mut().expect("it is taken only by `drop`")
    }

    /// The port of the first rail.
    #[inline]
    fn port(&mut self) -> &mut Port {
        self.rails().port(0)
    }

    /// Any peer that has been seen has one, until it is forgotten.
    #[inline]
    fn link(&mut self, peer: Rank) -> &mut Link {
        self.links.get_mut(peer).expect("the peer has a link")
    }

    /// The link to `peer`, which is made with `token` if there is none.
    fn link_or_new(&mut self, peer: Rank, token: u64) -> &mut Link {
        self.links.get_or_insert_with(peer, || {
            self.peers.push(peer);
            Box::new(Link::new(token, &self.membership))
        })
    }

    fn for_each_peer(&mut self, mut visit: impl FnMut(&mut Self, Rank)) {
        (0..self.peers.len()).for_each(|index| visit(self, self.peers[index]));
    }

    fn set_timer(&mut self, peer: Rank, after: Duration) {
        let due = Instant::now() + after;
        self.link(peer).due = Some(due);
        self.bell.ring_by(due);
    }

    fn run_timers(&mut self) {
        self.door.iter_mut().for_each(|door| door.run_timers(&mut self.bell));
        let now = Instant::now();
        self.for_each_peer(|this, peer| match this.link(peer).due.take_if(|due| *due <= now) {
            None => this.link(peer).due.into_iter().for_each(|due| this.bell.ring_by(due)),
            Some(_) => match this.link(peer).phase {
                Phase::Dialling(address) => this.on_dial_overdue(peer, address),
                Phase::Joined => this.ping(peer),
                _ => this.on_parting_overdue(peer),
            },
        });
    }

    fn retry_later(&mut self, peer: Rank) {
        self.to_retry.insert(peer);
        self.bell.ring();
    }
}

impl Transport for FabricTransport {
    fn name(&self) -> &str {
        &self.name
    }

    fn interfaces(&self) -> Vec<String> {
        self.devices.clone()
    }

    /// A lane needs no address, since its first lane has been connected to the peer.
    fn connect(&mut self, peer: Rank, address: Option<SocketAddr>) -> Result<()> {
        let address = address
            .or_else(|| self.family.door_of(peer))
            .ok_or_else(|| lost(peer, "it has no address"))?;
        if self.links.contains(peer) { Ok(()) } else { self.dial(peer, address) }
    }

    fn adopt(
        &mut self,
        socket: CloseOnFork,
        terms: Terms,
        dialled: Option<SocketAddr>,
    ) -> Result<()> {
        self.adopt_socket(socket, terms, dialled)
    }

    fn disconnect(&mut self, peer: Rank) {
        self.cut(peer);
    }

    fn forget(&mut self, peer: Rank) -> bool {
        self.remove_link(peer)
    }

    /// A further lane has short frames, which spares it the buffers for long ones.
    fn max_frame(&self, peer: Rank) -> usize {
        let rails = self.rails.as_ref().filter(|_| !lane::is_remote_lane(peer));
        rails.map_or(SHORT_FRAME, |rails| rails.ports()[0].max_frame())
    }

    fn send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        self.send_message(peer, head, body)
    }

    fn poll(&mut self, frame: &mut [u8], landing: Option<&mut Landing<'_>>) -> Option<Event> {
        self.next_event(frame, landing)
    }

    fn service(&mut self) -> bool {
        let (mut room, mut is_timed, mut has_traffic) = ([MaybeUninit::uninit(); 64], false, false);
        for token in self.bell.take_tokens(&mut room) {
            match token {
                bell::QUEUE => has_traffic = true,
                bell::TIMER => is_timed = true,
                bell::DOOR => self.door.iter_mut().for_each(|door| door.accept(&mut self.bell)),
                bell::FIRST_STRANGER.. => {
                    if let Some((socket, hello)) =
                        self.door.as_mut().and_then(|door| door.question(token, Record::into_hello))
                    {
                        self.on_hello(socket, &hello);
                    }
                }
                peer => self.read_socket(peer as Rank),
            }
        }
        // Last, so that a process that has itself been stopped first hears what came meanwhile.
        if is_timed {
            self.run_timers();
        }
        has_traffic
    }

    fn arm(&mut self) -> Sleep {
        let rails = self.rails.as_mut().expect("it is taken only by `drop`");
        if !self.events.is_empty() {
            return Sleep::No;
        }
        if !self.is_in_use {
            self.bell.arm(None);
            return Sleep::UntilReadable;
        }
        if !self.ear.turn_to_fd(rails) {
            return Sleep::No;
        }
        self.bell.arm(rails.wait_fds());
        self.is_retrying = std::mem::take(&mut self.is_refused);
        let sleep = match rails.has_wait_fds() {
            true if rails.kind() == Kind::Cxi => Sleep::AtMost(CXI_NAP),
            true => Sleep::UntilReadable,
            false => {
                self.nap = (self.nap + self.nap / 4).min(LONGEST_NAP);
                Sleep::AtMost(self.nap)
            }
        };
        if self.is_retrying { sleep.min(Sleep::AtMost(RETRY)) } else { sleep }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bell.epoll.as_fd())
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }

    fn count(&self, usage: &mut Usage) {
        self.rails.iter().for_each(|rails| rails.count(usage));
        let sockets =
            self.links.iter().flat_map(|(_, link)| link.socket.iter().chain(&link.crossed));
        usage.fds += Bell::FDS + self.door.as_ref().map_or(0, Door::fds) + sockets.count();
        usage.fds += usize::from(self.seat.is_some());
        usage.domains += if self.has_own_domain { self.devices.len() } else { 0 };
    }

    /// A peer that has our goodbye ends the link, and nothing else says that a frame has arrived.
    fn is_flushed(&self) -> bool {
        self.links.iter().all(|(_, link)| !link.is_open || matches!(link.phase, Phase::Gone))
    }
}

impl Rdma for FabricTransport {
    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator> {
        self.rails().expose(peer, extent, writable)
    }

    fn register_message(&mut self, peer: Rank, extent: Extent<'_>) -> Result<Locator> {
        self.rails().expose_message(peer, extent)
    }

    fn deregister(&mut self, peer: Rank, locator: Locator) {
        self.rails().withdraw(peer, locator);
    }

    fn max_transfer(&self) -> usize {
        let ports = self.rails.iter().flat_map(Rails::ports);
        let piece = if self.devices.len() > 1 { STRIPE } else { LARGEST_PIECE };
        ports.map(Port::max_transfer).fold(piece, usize::min)
    }

    fn is_software(&self) -> bool {
        self.is_software
    }

    #[allow(unsafe_code)]
    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post> {
        let (len, is_read) = (transfer.local.len, transfer.direction == Direction::Read);
        let has_rounds = !self.rails().kind().is_hardware();
        let Some(link) = self.links.get(peer) else { return Ok(Post::Busy) };
        if is_read && has_rounds && link.reads.is_full() {
            return Ok(Post::Busy);
        } else if !is_read && !self.is_software {
            // The key may be that of the region's other peers too, and so work even if we have been cut off.
            self.look_for_bye(peer);
        }
        // SAFETY: the caller's promise is passed on.
        let post = unsafe { self.post_transfer(peer, transfer) }?;
        if is_read && post == Post::InFlight {
            self.link(peer).reads.on_posted(len);
        }
        Ok(post)
    }

    fn is_parting(&self, peer: Rank) -> bool {
        self.links.get(peer).is_some_and(|link| !matches!(link.phase, Phase::Gone))
    }

    fn give_up(&mut self, peer: Rank, why: &str) -> bool {
        let is_connected = self.links.get(peer).is_some_and(|link| link.is_open && !link.is_cut());
        if is_connected {
            // Its `Bye` says how many messages there are to wait for.
            self.read_socket(peer);
            self.fail(peer, why);
        }
        is_connected
    }
}
