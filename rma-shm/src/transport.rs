//! The [`Transport`] over a set of links.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rma_core::Rank;
use rma_core::control::ControlSegment;
use rma_core::error::{Result, lost, system};
use rma_core::memory::{Extent, Memory};
use rma_core::transport::{
    Event, Landing, Locator, MAX_FRAME, Mapping, Post, Rdma, SHORT_FRAME, Sleep, Terms, Transport,
    Usage, gift_key,
};
use rma_fork::CloseOnFork;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use crate::bell;
use crate::channel::Outgoing;
use crate::door::{BELL, CALLER, DOOR, Door, Hello, Identity, Pass, RETRY};
use crate::link::{Link, Obstacle};
use crate::packet::{Refusal, Socket};
use crate::retry::Retry;
use crate::segment::SharedWords;
use crate::staging::{self, Staging};

pub struct ShmTransport {
    door: Door,
    retry: Retry,
    /// Absent if there is no job.
    staging: Option<Staging>,
    /// Sorted by peer.
    links: Vec<Link>,
    /// The link that the next poll starts with, so that a busy one starves no other.
    turn: usize,
    /// Peers that were not there when dialled, until the engine has been told.
    absent: Vec<Rank>,
    gone: BTreeSet<Rank>,
    /// The links are connections, which stream their transfers and map nothing.
    is_for_outsiders: bool,
}

impl ShmTransport {
    /// Starts to listen. No peer may connect before this has returned. A link fails once the
    /// system has let no file be passed for as long as `patience`.
    pub fn new(identity: Identity, control: SharedWords, patience: Duration) -> Result<Self> {
        Self::open(identity, Some(control), patience)
    }

    fn open(identity: Identity, control: Option<SharedWords>, patience: Duration) -> Result<Self> {
        let segment = control.as_ref().map(|control| ControlSegment::new(control.words()));
        let (is_for_outsiders, door) = (control.is_none(), Door::open(identity, segment)?);
        let retry =
            Retry::new(&door.epoll, patience).map_err(|error| system("make a timer", error))?;
        Ok(Self {
            door,
            retry,
            staging: control.map(Staging::new),
            links: Vec::new(),
            turn: 0,
            absent: Vec::new(),
            gone: BTreeSet::new(),
            is_for_outsiders,
        })
    }

    /// One that belongs to no job, and so has only the links that it [adopts](Self::adopt).
    pub fn for_outsiders(patience: Duration) -> Result<Self> {
        Self::open(Identity { job: 0, secret: [0; 32], rank: 0, size: 1 }, None, patience)
    }

    #[inline(always)]
    fn find(&self, peer: Rank) -> std::result::Result<usize, usize> {
        self.links.binary_search_by_key(&peer, |link| link.peer)
    }

    fn linked(&self, peer: Rank) -> Result<usize> {
        self.find(peer).map_err(|_| lost(peer, "it is not connected"))
    }

    /// Sends the files that wait in a link, and sees to it that the rest are tried again.
    fn flush(&mut self, index: usize) -> Option<Obstacle> {
        let obstacle = self.links[index].flush(&self.door, || self.retry.reset());
        obstacle.inspect(|_| self.retry.schedule())
    }

    fn flush_all(&mut self) {
        self.retry.on_timer();
        let (mut is_at_limit, mut has_given_up) = (false, false);
        for index in 0..self.links.len() {
            if self.flush(index) == Some(Obstacle::UserLimit) {
                is_at_limit = true;
                if !self.retry.is_overdue() {
                    // The other links would be refused too.
                    break;
                }
                self.links[index].give_up(Errno::TOOMANYREFS);
                has_given_up = true;
            }
        }
        if has_given_up || !is_at_limit {
            self.retry.reset();
        }
    }

    fn hear_caller(&mut self, peer: Rank) {
        if let Some((socket, hello)) = self.door.hear(peer) {
            self.admit(socket, hello);
        }
    }

    fn admit(&mut self, socket: Socket, hello: Hello) {
        let peer = hello.rank;
        let place = self.find(peer);
        if self.gone.contains(&peer) || place.is_ok_and(|index| self.links[index].is_open()) {
            return socket.refuse(Refusal::Unwelcome);
        }
        if socket.set_token(peer.into()).is_err() {
            return socket.refuse(Refusal::Limit);
        }
        match place {
            Ok(index) => self.links[index].welcome(hello, Some(socket)),
            Err(index) => {
                let Ok(outgoing) = Outgoing::create() else {
                    return socket.refuse(Refusal::Limit);
                };
                let mut link = Link::new(peer, outgoing, socket, self.door.pass());
                link.welcome(hello, None);
                self.links.insert(index, link);
                self.flush(index);
            }
        }
    }

    /// A peer that is gone may have left its hello at the door, and frames behind it.
    fn after_hang_up(&mut self, peer: Rank) {
        self.hear_caller(peer);
        if let Ok(index) = self.find(peer) {
            self.links[index].read_sockets();
        }
    }

    /// Most polls find nothing, and the sooner one ends the sooner the next sees a frame.
    #[inline(always)]
    fn has_news(&self) -> bool {
        !self.absent.is_empty() || self.links.iter().any(Link::has_news)
    }

    #[inline(never)]
    fn take_news(
        &mut self,
        frame: &mut [u8],
        mut landing: Option<&mut Landing<'_>>,
    ) -> Option<Event> {
        for _ in 0..self.links.len() {
            let index = if self.turn < self.links.len() { self.turn } else { 0 };
            self.turn = index + 1;
            let link = &mut self.links[index];
            if let connected @ Some(_) = link.take_connected() {
                return connected;
            }
            if link.is_bulk_due()
                && let event @ Some(_) = link.move_bulk()
            {
                return event;
            }
            if let Some(len) = link.receive(frame, landing.as_deref_mut()) {
                return Some(Event::Frame { peer: link.peer, len });
            }
            if let event @ Some(_) = link.move_bulk() {
                return event;
            }
            if link.end.is_some() {
                return Some(self.bury(index));
            }
        }
        let peer = self.absent.pop()?;
        Some(Event::Lost {
            peer,
            error: lost(peer, "its process ended, or it left the job"),
            silent: true,
        })
    }

    #[inline(never)]
    fn send_staged(&mut self, index: usize, head: &[u8], body: &[u8]) -> Option<()> {
        let (links, staging) = (&mut self.links, self.staging.as_mut()?);
        links[index].may_send().then_some(())?;
        let has_read = |peer, record| {
            let index = links.binary_search_by_key(&peer, |link| link.peer).ok()?;
            Some(links[index].has_read(record))
        };
        let place = staging.store(head, body, has_read)?;
        staging.hold(place, links[index].peer, links[index].send_staged(place)?);
        Some(())
    }

    #[cold]
    fn bury(&mut self, index: usize) -> Event {
        let (peer, (why, silent)) = (self.links[index].peer, self.links[index].epitaph());
        let error = lost(peer, why);
        // The engine still needs the channel of a connection, and answers this event with a disconnect.
        if !self.is_for_outsiders {
            self.disconnect(peer);
        }
        Event::Lost { peer, error, silent }
    }
}

impl Transport for ShmTransport {
    fn name(&self) -> &str {
        "shm"
    }

    fn connect(&mut self, peer: Rank, _address: Option<SocketAddr>) -> Result<()> {
        let Err(index) = self.find(peer) else { return Ok(()) };
        let outgoing = Outgoing::create()?;
        match self.door.dial(peer)? {
            Some(socket) => self
                .links
                .insert(index, Link::new(peer, outgoing, socket, self.door.pass()).knock()?),
            // It cannot have sent us anything: sending starts when our hello has come.
            None => {
                self.gone.insert(peer);
                self.absent.push(peer);
            }
        }
        Ok(())
    }

    fn adopt(
        &mut self,
        socket: CloseOnFork,
        Terms { peer, alias, secret, .. }: Terms,
        _dialled: Option<SocketAddr>,
    ) -> Result<()> {
        let index = self.find(peer).expect_err("the number is new");
        let socket = Socket::new(socket, &self.door.epoll, peer.into());
        let socket = socket.map_err(|error| system("watch a connection", error))?;
        let outgoing = Outgoing::create().inspect_err(|_| socket.refuse(Refusal::Limit))?;
        let link =
            Link::new(peer, outgoing, socket, Pass { secret, rank: alias, is_connection: true });
        self.links.insert(index, link);
        self.flush(index);
        Ok(())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.links.retain(|link| link.peer != peer);
        self.absent.retain(|&absent| absent != peer);
        self.gone.insert(peer);
    }

    fn forget(&mut self, peer: Rank) -> bool {
        self.gone.remove(&peer);
        true
    }

    fn max_tried_frame(&self, _peer: Rank) -> usize {
        if self.staging.is_some() { MAX_FRAME } else { SHORT_FRAME }
    }

    fn send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        let (Ok(index), len) = (self.find(peer), head.len() + body.len()) else {
            return Post::Busy;
        };
        if len >= staging::SHORTEST && self.send_staged(index, head, body).is_some() {
            Post::Done
        } else if len <= SHORT_FRAME {
            self.links[index].send(head, body)
        } else {
            Post::Busy
        }
    }

    fn poll(&mut self, frame: &mut [u8], landing: Option<&mut Landing<'_>>) -> Option<Event> {
        if self.has_news() { self.take_news(frame, landing) } else { None }
    }

    fn service(&mut self) -> bool {
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&self.door.epoll, &mut events, Some(&Timespec::default()))
        else {
            return false;
        };
        for token in ready.iter().map(|event| event.data.u64()) {
            match token {
                BELL => self.door.eventfd.clear(),
                DOOR => self.door.answer(),
                RETRY => self.flush_all(),

                caller @ CALLER.. => self.hear_caller((caller - CALLER) as Rank),
                peer => {
                    let Ok(index) = self.find(peer as Rank) else { continue };
                    self.links[index].read_sockets();
                    self.flush(index);
                    if self.links[index].end.is_some() {
                        self.after_hang_up(peer as Rank);
                    }
                }
            }
        }
        false
    }

    fn arm(&mut self) -> Sleep {
        bell::arm(self.links.iter().filter_map(Link::our_bell));
        Sleep::UntilReadable
    }

    fn count(&self, usage: &mut Usage) {
        // The timer has one.
        usage.fds += self.door.fds() + 1;
        usage.bytes += self.staging.as_ref().map_or(0, Staging::backed);
        self.links.iter().for_each(|link| link.count(usage));
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.door.epoll.as_fd())
    }

    fn mapping(&mut self) -> Option<&mut dyn Mapping> {
        if self.is_for_outsiders { None } else { Some(self) }
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }

    fn motion(&self, peer: Rank) -> u64 {
        self.find(peer).map_or(0, |index| self.links[index].motion())
    }
}

impl Mapping for ShmTransport {
    fn share(&mut self, peer: Rank, extent: Extent<'_>) -> Result<Locator> {
        let index = self.linked(peer)?;
        let segment = extent.segment.expect("only a segment is mapped");
        self.links[index].share(segment, extent.memory);
        self.flush(index);
        Ok(Locator::new(segment.into(), extent.offset as u64))
    }

    fn map(&mut self, peer: Rank, key: u64) -> Result<Arc<dyn Memory>> {
        let index = self.linked(peer)?;
        self.links[index].map(key)
    }

    fn give(&mut self, peer: Rank, key: u32, memory: &Arc<dyn Memory>) -> Result<()> {
        self.links[self.linked(peer)?].give(gift_key(key), memory)
    }

    fn claim(&mut self, peer: Rank, key: u32) -> Result<Arc<dyn Memory>> {
        let index = self.linked(peer)?;
        self.links[index].take(gift_key(key))
    }
}

mod streaming;
#[cfg(test)]
mod tests;
