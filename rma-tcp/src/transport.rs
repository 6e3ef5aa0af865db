//! The [`Transport`] over a set of links.

mod joining;
mod polling;

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::Rank;
use rma_core::error::{Cause, Result, lost, system};
use rma_core::memory::Extent;
use rma_core::ranks::RankMap;
use rma_core::stream::{Channel, MOST_TRANSFERS, Span};
use rma_core::transport::{
    Event, Landing, Locator, MAX_FRAME, Post, Rdma, Sleep, Terms, Transfer, Transport, Usage,
};
use rma_fork::CloseOnFork;
use rma_net::bell::{self, Bell};
use rma_net::{Door, Membership};
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use rustix::io::Errno;

use crate::hello::Greeting;
use crate::inbox::Inbox;
use crate::leaving::{self, Leaving};
use crate::link::Link;
use crate::liveness::{CHECKS, Verdict, Watch};
use crate::stream::End;
use crate::sys::TcpInfo;
use joining::Joining;

pub struct TcpTransport {
    membership: Membership,
    /// Absent if the transport has only connections from outside the job.
    door: Option<Door<Greeting>>,
    joining: Joining,
    links: RankMap<Box<Link>>,
    /// The peers of `links`.
    peers: Vec<Rank>,
    leaving: Leaving,
    bell: Bell,
    /// The epoll set of `links`, and the links that have something to read or write and have not had their turn.
    sockets: Arc<OwnedFd>,
    ready: VecDeque<(Rank, EventFlags)>,
    inbox: Inbox,
    /// The peer whose bytes are in the inbox.
    reader: Option<Rank>,
    /// The links that may have undelivered bytes, and when they are all checked next.
    watched: Vec<Rank>,
    next_check: Option<Instant>,
    events: VecDeque<(Rank, Event)>,
}

impl TcpTransport {
    /// Starts to listen for the other ranks of a job. A link is encrypted if either rank `encrypts`.
    pub fn open(
        membership: Membership,
        ip: IpAddr,
        ports: RangeInclusive<u16>,
        encrypts: bool,
    ) -> Result<Self> {
        let mut this = Self::for_outsiders(membership.timeout)?;
        this.door = Some(Door::open(membership.clone(), ip, ports, &this.bell)?);
        (this.membership, this.joining.encrypts) = (membership, encrypts);
        Ok(this)
    }

    /// A transport that listens for nobody, and so has only the links that it adopts.
    pub fn for_outsiders(timeout: Duration) -> Result<Self> {
        let sockets = epoll::create(CreateFlags::CLOEXEC)
            .map_err(|error| system("wait for sockets", error))?;
        Ok(Self {
            membership: Membership::none(timeout),
            door: None,
            joining: Joining::default(),
            links: RankMap::default(),
            peers: Vec::new(),
            leaving: Leaving::new(timeout),
            bell: Bell::new(Some(sockets.as_fd()))?,
            sockets: sockets.into(),
            ready: VecDeque::new(),
            inbox: Inbox::default(),
            reader: None,
            watched: Vec::new(),
            next_check: None,
            events: VecDeque::new(),
        })
    }

    /// What the other ranks need to reach this one.
    pub fn address(&self) -> Option<SocketAddr> {
        self.door.as_ref().map(|door| door.address)
    }

    fn report(&mut self, peer: Rank, event: Event) {
        self.events.push_back((peer, event));
        self.bell.ring();
    }

    fn add_link(&mut self, fd: CloseOnFork, terms: Terms, is_dialler: bool) -> Result<()> {
        let peer = terms.peer;
        let mut link =
            Box::new(Link::new(fd, terms, is_dialler, self.membership.timeout, &self.sockets)?);
        if !terms.is_encrypted {
            link.is_announced = true;
            self.report(peer, Event::Connected { peer, mappable: None });
        }
        link.flush();
        self.links.get_or_insert_with(peer, || link);
        self.peers.push(peer);
        self.watch(peer);
        Ok(())
    }

    /// Has a link checked until all that it has written is delivered.
    #[inline]
    fn watch(&mut self, peer: Rank) {
        if let Some(link) = self.links.get_mut(peer).filter(|link| link.watch.is_none()) {
            link.watch = Some(Watch::default());
            self.plan_check(peer);
        }
    }

    #[cold]
    fn plan_check(&mut self, peer: Rank) {
        let interval = self.membership.timeout / CHECKS;
        self.watched.push(peer);
        self.bell.ring_by(*self.next_check.get_or_insert_with(|| Instant::now() + interval));
    }

    fn check(&mut self, peer: Rank) {
        let (timeout, Some(link)) = (self.membership.timeout, self.links.get_mut(peer)) else {
            return;
        };
        let info = TcpInfo::of(link.stream.as_fd());
        let Some(watch) = &mut link.watch else { return };
        // A rank of the job may take as long as it is stopped, but a connection's handshake is bounded.
        let has_deadline = !link.is_announced && self.door.is_none();
        match watch.check(&info) {
            _ if has_deadline && watch.is_overdue() => link.fail(End::Fault(format!(
                "it has not finished the TLS handshake within RMA_PEER_TIMEOUT, which is {timeout:?}"
            ))),
            Verdict::Idle if !link.has_output() && !has_deadline => link.watch = None,
            Verdict::Idle | Verdict::Alive => self.plan_check(peer),
            Verdict::Silent => link.fail(End::Socket(Some(Errno::TIMEDOUT))),
            Verdict::BlackHole => link.fail(End::Fault(format!(
                "its host answers, but has got none of our data within RMA_PEER_TIMEOUT, which is {timeout:?}; \
                 check that the path carries packets of the interface's MTU"
            ))),
        }
    }

    fn run_timers(&mut self) {
        if self.next_check.take_if(|due| *due <= Instant::now()).is_some() {
            let due = self.watched.len();
            (0..due).for_each(|index| self.check(self.watched[index]));
            self.watched.drain(..due);
        }
        self.next_check.into_iter().for_each(|due| self.bell.ring_by(due));
        self.door.iter_mut().for_each(|door| door.run_timers(&mut self.bell));
        self.leaving.run_timers(&mut self.bell);
        self.end_overdue_dials();
    }
}

impl Transport for TcpTransport {
    fn name(&self) -> &str {
        if self.joining.encrypts { "tcp:tls" } else { "tcp" }
    }

    fn name_for(&self, peer: Rank) -> &str {
        if self.links.get(peer).is_some_and(|link| link.stream.tls.is_some()) {
            "tcp:tls"
        } else {
            "tcp"
        }
    }

    fn connect(&mut self, peer: Rank, address: Option<SocketAddr>) -> Result<()> {
        let address = address.ok_or_else(|| lost(peer, "it has no address"))?;
        if self.is_known(peer) { Ok(()) } else { self.dial(peer, address, 1) }
    }

    fn adopt(
        &mut self,
        socket: CloseOnFork,
        terms: Terms,
        dialled: Option<SocketAddr>,
    ) -> Result<()> {
        self.add_link(socket, terms, dialled.is_some())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.stop_joining(peer);
        self.events.retain(|&(other, _)| other != peer);
        if self.reader.take_if(|reader| *reader == peer).is_some() {
            self.inbox.keep_last(0);
        }
        if let Some(link) = self.links.remove(peer) {
            self.peers.retain(|&other| other != peer);
            self.leaving.add(link, &mut self.bell);
        }
    }

    fn max_frame(&self, _peer: Rank) -> usize {
        MAX_FRAME
    }

    fn send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        let post = self.links.get_mut(peer).map_or(Post::Busy, |link| link.send(head, body));
        self.watch(peer);
        post
    }

    fn send_soon(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        let Some(link) = self.links.get_mut(peer) else { return Post::Busy };
        let had_output = link.has_output();
        if !link.queue(head, body) {
            return self.send(peer, head, body);
        } else if !had_output {
            self.ready.push_back((peer, EventFlags::OUT));
        }
        self.watch(peer);
        Post::InFlight
    }

    fn poll(&mut self, frame: &mut [u8], landing: Option<&mut Landing<'_>>) -> Option<Event> {
        // Whoever takes an event may stop polling with more in the inbox, or with a post to retry.
        self.next_event(frame, landing).inspect(|_| self.bell.ring())
    }

    fn service(&mut self) -> bool {
        let (mut room, mut is_timed) = ([MaybeUninit::uninit(); 64], false);
        for token in self.bell.take_tokens(&mut room) {
            match token {
                bell::QUEUE => {}
                bell::TIMER => is_timed = true,
                bell::DOOR => self.door.iter_mut().for_each(|door| door.accept(&mut self.bell)),
                leaving::FIRST_TOKEN.. => self.leaving.serve(token),
                bell::FIRST_STRANGER.. => self.question(token),
                peer => self.go_on_dialling(peer as Rank),
            }
        }
        // Last, so that a process that has itself been stopped first hears what came meanwhile.
        if is_timed {
            self.run_timers();
        }
        false
    }

    fn arm(&mut self) -> Sleep {
        self.bell.arm(Some(self.sockets.as_fd()));
        if self.events.is_empty() { Sleep::UntilReadable } else { Sleep::No }
    }

    fn arm_briefly(&mut self) -> Sleep {
        self.bell.arm_briefly(self.sockets.as_fd());
        Sleep::UntilReadable
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bell.epoll.as_fd())
    }

    fn motion(&self, peer: Rank) -> u64 {
        self.links.get(peer).map_or(0, |link| link.motion)
    }

    fn count(&self, usage: &mut Usage) {
        let sockets = self.joining.fds() + self.peers.len() + self.leaving.len();
        usage.fds += Bell::FDS + 1 + self.door.as_ref().map_or(0, Door::fds) + sockets;
        usage.bytes += self.inbox.size();
    }

    /// A peer that has our goodbye ends the link.
    fn is_flushed(&self) -> bool {
        self.links.iter().all(|(_, link)| !link.is_announced)
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

impl Rdma for TcpTransport {
    fn is_streamed(&self) -> bool {
        true
    }

    fn channel(&mut self, peer: Rank) -> Option<&mut Channel> {
        self.links.get_mut(peer).map(|link| &mut link.channel)
    }

    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator> {
        Ok(self
            .links
            .get_mut(peer)
            .ok_or(Cause::Closed)?
            .channel
            .register(Span::new(extent, writable)))
    }

    fn deregister(&mut self, peer: Rank, locator: Locator) {
        if let Some(link) = self.links.get_mut(peer) {
            link.channel.deregister(locator.key);
        }
    }

    fn max_transfer(&self) -> usize {
        usize::MAX
    }

    fn is_software(&self) -> bool {
        true
    }

    /// A transfer that finds others in flight waits for the next poll, and shares its system call.
    #[allow(unsafe_code)]
    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post> {
        let link =
            self.links.get_mut(peer).filter(|link| link.channel.transfers() < MOST_TRANSFERS);
        let Some(link) = link else { return Ok(Post::Busy) };
        let had_output = link.has_output();
        link.channel.start(transfer);
        if link.channel.transfers() == 1 {
            link.flush();
        } else if !had_output {
            self.ready.push_back((peer, EventFlags::OUT));
        }
        self.watch(peer);
        Ok(Post::InFlight)
    }

    fn cancel(&mut self, peer: Rank, id: usize) {
        if let Some(link) = self.links.get_mut(peer) {
            link.channel.cancel(id);
            link.flush();
            self.watch(peer);
        }
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        self.door = None;
        std::mem::take(&mut self.peers).into_iter().for_each(|peer| self.disconnect(peer));
        self.leaving.finish();
    }
}
