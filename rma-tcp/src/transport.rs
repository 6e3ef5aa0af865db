//! The [`Transport`] over a set of links.

mod joining;
mod polling;
mod rails;

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::error::{Cause, Result, lost, system};
use rma_core::memory::Extent;
use rma_core::ranks::RankMap;
use rma_core::stream::{CHUNK, Channel, Span};
use rma_core::transport::{
    Event, Landing, Locator, MAX_FRAME, Post, Rdma, Sleep, Terms, Transfer, Transport, Usage,
};
use rma_core::{Rank, lane};
use rma_fork::CloseOnFork;
use rma_net::bell::{self, Bell};
use rma_net::{Door, Interface, Membership};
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
use rails::Rail;

pub struct TcpTransport {
    membership: Membership,
    /// Otherwise the transport has only connections from outside the job.
    is_in_job: bool,
    door: Door<Greeting>,
    ports: RangeInclusive<u16>,
    rails: Vec<Rail>,
    joining: Joining,
    /// A further rail of a peer has a link of its own, under its [number](rails::link_of).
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
        interfaces: Vec<Interface>,
        ports: RangeInclusive<u16>,
        encrypts: bool,
    ) -> Result<Self> {
        let mut this = Self::new(membership, interfaces, ports)?;
        (this.is_in_job, this.joining.encrypts) = (true, encrypts);
        this.listen_from(0).map(|()| this)
    }

    /// A transport that has only the links that it adopts, and their further rails if it has several `interfaces`.
    pub fn for_outsiders(
        timeout: Duration,
        interfaces: Vec<Interface>,
        ports: RangeInclusive<u16>,
    ) -> Result<Self> {
        Self::new(Membership::none(timeout), interfaces, ports)
    }

    fn new(
        membership: Membership,
        interfaces: Vec<Interface>,
        ports: RangeInclusive<u16>,
    ) -> Result<Self> {
        let sockets = epoll::create(CreateFlags::CLOEXEC)
            .map_err(|error| system("wait for sockets", error))?;
        let (bell, timeout) = (Bell::new(Some(sockets.as_fd()))?, membership.timeout);
        Ok(Self {
            door: Door::new(membership.clone(), &bell),
            membership,
            is_in_job: false,
            ports,
            rails: interfaces.into_iter().map(|interface| Rail { interface, door: None }).collect(),
            joining: Joining::default(),
            links: RankMap::default(),
            peers: Vec::new(),
            leaving: Leaving::new(timeout),
            bell,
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
        self.rails.first()?.door
    }

    fn report(&mut self, peer: Rank, event: Event) {
        self.events.push_back((peer, event));
        self.bell.ring();
    }

    fn add_link(&mut self, fd: CloseOnFork, terms: Terms, is_dialler: bool) -> Result<()> {
        let peer = terms.peer;
        let mut link =
            Box::new(Link::new(fd, terms, is_dialler, self.membership.timeout, &self.sockets)?);
        if let Some(first) = self.links.get(lane::rank_of(peer)) {
            link.channel = first.channel.sibling();
        }
        link.flush();
        self.links.get_or_insert_with(peer, || link);
        self.peers.push(peer);
        if !terms.is_encrypted
            && let Some(event) = self.announce(peer)
        {
            self.report(peer, event);
        }
        self.watch(peer);
        Ok(())
    }

    /// Takes a link into use. The engine hears only of a peer's first.
    fn announce(&mut self, peer: Rank) -> Option<Event> {
        self.links.get_mut(peer)?.is_announced = true;
        if lane::is_remote_lane(peer) {
            return None;
        }
        self.invite(peer);
        Some(Event::Connected { peer, mappable: None })
    }

    fn remove_link(&mut self, peer: Rank) {
        if self.reader.take_if(|reader| *reader == peer).is_some() {
            self.inbox.keep_last(0);
        }
        if let Some(link) = self.links.remove(peer) {
            self.peers.retain(|&other| other != peer);
            self.leaving.add(link, &mut self.bell);
        }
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
        let has_deadline = !link.is_announced && !self.is_in_job;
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
        self.door.run_timers(&mut self.bell);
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

    fn interfaces(&self) -> Vec<String> {
        self.rails.iter().map(|rail| rail.interface.name.clone()).collect()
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
        if dialled.is_none() {
            self.listen_from(1)?;
        }
        self.add_link(socket, terms, dialled.is_some())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.events.retain(|&(other, _)| other != peer);
        for link in self.links_of(peer) {
            self.stop_joining(link);
            self.remove_link(link);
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
                bell::DOOR => self.door.accept(&mut self.bell),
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
        self.links_of(peer).filter_map(|link| self.links.get(link)).map(|link| link.motion).sum()
    }

    fn count(&self, usage: &mut Usage) {
        let sockets = self.joining.fds() + self.peers.len() + self.leaving.len();
        usage.fds += Bell::FDS + 1 + self.door.fds() + sockets;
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

    fn for_each_channel(&mut self, peer: Rank, visit: &mut dyn FnMut(&mut Channel)) {
        for link in self.links_of(peer) {
            self.links.get_mut(link).into_iter().for_each(|link| visit(&mut link.channel));
        }
    }

    /// The channels of a peer all give the same key.
    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator> {
        let mut locator = None;
        self.for_each_channel(peer, &mut |it| {
            locator = Some(it.register(Span::new(extent, writable)))
        });
        Ok(locator.ok_or(Cause::Closed)?)
    }

    fn deregister(&mut self, peer: Rank, locator: Locator) {
        self.for_each_channel(peer, &mut |channel| channel.deregister(locator.key));
    }

    fn max_transfer(&self) -> usize {
        if self.rails.len() > 1 { CHUNK } else { usize::MAX }
    }

    fn is_software(&self) -> bool {
        true
    }

    /// A transfer that finds others in flight waits for the next poll, and shares its system call.
    #[allow(unsafe_code)]
    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post> {
        let Some((peer, link)) = self.freest_link(peer, transfer.local.len) else {
            return Ok(Post::Busy);
        };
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
        for peer in self.links_of(peer) {
            if let Some(link) = self.links.get_mut(peer) {
                link.channel.cancel(id);
                link.flush();
                self.watch(peer);
            }
        }
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        self.door = Door::new(self.membership.clone(), &self.bell);
        std::mem::take(&mut self.peers).into_iter().for_each(|link| self.remove_link(link));
        self.leaving.finish();
    }
}
