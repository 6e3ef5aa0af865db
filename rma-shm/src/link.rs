//! Everything that this endpoint holds for one peer.
//!
//! Each side sends one hello: on the socket that it dialled, or else on the one that it accepted.
//! When both dial at once, both sockets are kept, so there is no race to settle.
//!
//! Files that the system will not take yet wait in a queue. No frame passes them, since it may name one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rma_core::error::{Checked, Result, Violation, lost, system};
use rma_core::memory::{Memory, Words};
use rma_core::stream::Channel;
use rma_core::transport::{Event, Landing, Mappable, Post, SHORT_FRAME, Usage};
use rma_core::{PROTOCOL_VERSION, Rank};
use rma_os::eventfd::EventFd;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::bell;
use crate::bulk::Bulk;
use crate::channel::{self, Incoming, Outgoing};
use crate::door::{Door, Hello, Pass};
use crate::packet::{KNOCK, Packet, READY, REFUSED, Received, Refusal, SEGMENT, Socket};
use crate::ring::Popped;
use crate::segment::Segment;
use crate::staging::{self, Place};

/// Heaps grow geometrically, so no real one comes near this.
const MOST_SEGMENTS: usize = 1024;
const FRAMES_PER_SLICE: u32 = 16;

pub(crate) struct Link {
    pub(crate) peer: Rank,
    pass: Pass,
    greeting: Greeting,
    /// Our hello is first, until it has gone.
    unsent: VecDeque<Unsent>,
    outgoing: Outgoing,
    /// Present once the peer's hello has come.
    open: Option<Open>,
    /// The first is the one that we send on.
    sockets: Vec<Socket>,
    /// The peer's hello has come, and the engine has not been told.
    is_unannounced: bool,
    mappable: Option<Box<Mappable>>,
    /// Counts the turns in which the link has had news.
    turns: u32,
    pub(crate) end: Option<End>,
    sent: BTreeSet<u32>,
    segments: BTreeMap<u64, TheirSegment>,
}

/// How far our own hello has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Greeting {
    /// The peer has yet to answer our knock.
    Early,
    Due,
    Sent,
}

enum Unsent {
    Hello,
    Segment(u32, Arc<dyn Memory>),
}

/// Why files wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// The peer has yet to read what its socket holds.
    SocketFull,
    /// The user has too many in flight.
    UserLimit,
}

struct Open {
    incoming: Incoming,
    eventfd: EventFd,
    bulk: Box<Bulk>,
    /// The peer's control segment, which a connection does not have.
    control: Option<Words>,
}

enum TheirSegment {
    File(OwnedFd),
    Mapped(Arc<dyn Memory>),
}

/// Why a link is over. What is left in its ring is still delivered.
pub(crate) enum End {
    HungUp,
    Broken(String),
}

impl Link {
    /// For a peer that waits for our hello, which goes with the next [`flush`](Self::flush).
    pub(crate) fn new(peer: Rank, outgoing: Outgoing, socket: Socket, pass: Pass) -> Self {
        let (sent, segments) = Default::default();
        Self {
            peer,
            pass,
            greeting: Greeting::Due,
            unsent: [Unsent::Hello].into(),
            outgoing,
            open: None,
            sockets: vec![socket],
            is_unannounced: false,
            mappable: None,
            turns: 0,
            end: None,
            sent,
            segments,
        }
    }

    /// For a peer that we have dialled.
    pub(crate) fn knock(mut self) -> Result<Self> {
        self.greeting = Greeting::Early;
        match self.sockets[0].send(&self.pass.packet(KNOCK), &[]) {
            // Reading the socket tells why the peer hung up.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(self),
            Err(error) => Err(system(format!("greet rank {}", self.peer), error)),
        }
    }

    /// Sends the files that wait, and calls `on_sent` for each that goes.
    pub(crate) fn flush(&mut self, door: &Door, mut on_sent: impl FnMut()) -> Option<Obstacle> {
        while let Some(next) = self.unsent.front()
            && self.greeting != Greeting::Early
            && self.end.is_none()
        {
            let sent = match next {
                Unsent::Hello => door.greet(&self.sockets[0], &self.outgoing, &self.pass),
                Unsent::Segment(key, memory) => self.send_file((*key).into(), memory),
            };
            match sent {
                // Reading the socket tells why the peer hung up.
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {
                    self.greeting = Greeting::Sent;
                    self.unsent.pop_front();
                    on_sent();
                }
                Err(Errno::AGAIN) => return Some(Obstacle::SocketFull),
                Err(Errno::TOOMANYREFS) => return Some(Obstacle::UserLimit),
                Err(error) => self.give_up(error),
            }
        }
        None
    }

    /// Ends the link because its files cannot be passed.
    pub(crate) fn give_up(&mut self, error: Errno) {
        // A bare hang-up would pass for our death.
        self.sockets[0].refuse(Refusal::Limit);
        self.end = Some(End::Broken(system("pass shared memory to it", error).to_string()));
    }

    /// A ring counts for the rank that writes it.
    pub(crate) fn count(&self, usage: &mut Usage) {
        let files =
            self.segments.values().filter(|segment| matches!(segment, TheirSegment::File(_)));
        usage.fds += 1 + self.sockets.len() + usize::from(self.open.is_some()) + files.count();
        usage.queues += 1;
        usage.bytes += channel::BYTES + self.open.as_ref().map_or(0, |open| open.bulk.backed());
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(crate) fn welcome(&mut self, hello: Hello, socket: Option<Socket>) {
        self.sockets.extend(socket);
        let (we_cut, they_cut) = (self.outgoing.cut(), hello.incoming.cut());
        let control = hello.control.as_ref().map(|control| control.words().clone());
        self.mappable =
            hello.control.map(|control| Box::new(Mappable { control, we_cut, they_cut }));
        let bulk = Box::new(Bulk::new(self.outgoing.segment.clone(), hello.incoming.words.clone()));
        self.is_unannounced = true;
        self.open = Some(Open { incoming: hello.incoming, eventfd: hello.eventfd, bulk, control });
    }

    pub(crate) fn channel(&mut self) -> Option<&mut Channel> {
        self.open.as_mut().map(|open| &mut open.bulk.channel)
    }

    pub(crate) fn motion(&self) -> u64 {
        self.open.as_ref().map_or(0, |open| open.bulk.motion())
    }

    #[inline(always)]
    fn has_connected(&self) -> bool {
        self.is_unannounced && self.greeting == Greeting::Sent
    }

    /// Reports the link once, when both hellos have gone.
    pub(crate) fn take_connected(&mut self) -> Option<Event> {
        self.has_connected().then(|| {
            self.is_unannounced = false;
            Event::Connected { peer: self.peer, mappable: self.mappable.take() }
        })
    }

    pub(crate) fn our_bell(&self) -> Option<&std::sync::atomic::AtomicU64> {
        self.open.as_ref().map(|open| open.incoming.our_bell())
    }

    #[inline(always)]
    fn ring(&self) {
        if bell::must_ring(self.outgoing.their_bell())
            && let Some(open) = &self.open
        {
            // It can only fail when its count is full, and then the peer is awake anyway.
            open.eventfd.ring();
        }
    }

    #[inline(always)]
    pub(crate) fn may_send(&self) -> bool {
        self.open.is_some() && self.unsent.is_empty()
    }

    /// Sends the place of a staged frame if the ring has room, and gives the position of its record.
    pub(crate) fn send_staged(&mut self, place: Place) -> Option<u64> {
        self.outgoing.ring.push_staged(place.as_bytes()).inspect(|_| self.ring())
    }

    pub(crate) fn has_read(&mut self, record: u64) -> bool {
        self.outgoing.ring.is_read(record)
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, head: &[u8], body: &[u8]) -> Post {
        if !self.may_send() || !self.outgoing.ring.push(head, body) {
            return Post::Busy;
        }
        self.ring();
        // When both ends send and then wait, these two misses pass while the caller gets ready to poll.
        self.open.iter().for_each(|open| open.incoming.ring.prefetch());
        self.outgoing.ring.prefetch();
        Post::Done
    }

    /// Whether there is a frame, a connection or an end to report, or a transfer to move on.
    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        self.open
            .as_ref()
            .is_some_and(|open| open.incoming.ring.has_frame() || open.bulk.has_news())
            || self.has_connected()
            || self.end.is_some()
    }

    /// Copies the next frame out, and returns its length.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        frame: &mut [u8],
        landing: Option<&mut Landing<'_>>,
    ) -> Option<usize> {
        if self.is_unannounced {
            return None;
        }
        let mut landing = landing.filter(|landing| landing.peer == self.peer);
        let ring = &mut self.open.as_mut()?.incoming.ring;
        let received =
            match ring.pop(&mut frame[..SHORT_FRAME], landing.as_deref_mut()).transpose()? {
                Ok(Popped { is_staged: true, len, .. }) => self.receive_staged(len, frame, landing),
                Ok(Popped { len, made_room, .. }) => {
                    if made_room {
                        self.ring();
                    }
                    Ok(len)
                }
                Err(violation) => Err(violation),
            };
        received.map_err(|violation| self.end = Some(End::Broken(violation.0.into()))).ok()
    }

    /// The first `len` bytes of `frame` have the place.
    #[inline(never)]
    fn receive_staged(
        &mut self,
        len: usize,
        frame: &mut [u8],
        landing: Option<&mut Landing<'_>>,
    ) -> Checked<usize> {
        let (Some(Open { control: Some(control), incoming, .. }), Ok(place)) =
            (&mut self.open, Place::read_from_bytes(&frame[..len]))
        else {
            return Err(Violation("it staged a frame that it cannot have"));
        };
        let len = staging::load(control, place, frame, landing)?;
        incoming.ring.free();
        self.ring();
        Ok(len)
    }

    /// Writes a slice of the transfers' output. Returns true if it has.
    pub(crate) fn write_bulk(&mut self) -> bool {
        let Some(Open { bulk, .. }) = self.open.as_mut().filter(|_| self.end.is_none()) else {
            return false;
        };
        let has_written = bulk.write().map_err(|why| self.end = Some(End::Broken(why))) == Ok(true);
        if has_written {
            self.ring();
        }
        has_written
    }

    /// Whether the transfers go before the frames in this turn, so that a stream of frames does not starve them.
    #[inline]
    pub(crate) fn is_bulk_due(&mut self) -> bool {
        self.turns = self.turns.wrapping_add(1);
        self.turns.is_multiple_of(FRAMES_PER_SLICE)
    }

    /// Moves the transfers on by a slice in each direction.
    pub(crate) fn move_bulk(&mut self) -> Option<Event> {
        let is_sound = !self.is_unannounced && !matches!(self.end, Some(End::Broken(_)));
        let read = self.open.as_mut().filter(|open| is_sound && open.bulk.has_news())?.bulk.read();
        let read = read.map_err(|why| self.end = Some(End::Broken(why.0.into()))).ok()?;
        if !self.write_bulk() {
            read.as_ref()?;
            self.ring();
        }
        Some(read.flatten().map_or(Event::Traffic, |arrival| arrival.into_event(self.peer)))
    }

    /// Handles whatever the sockets hold.
    pub(crate) fn read_sockets(&mut self) {
        for index in 0..self.sockets.len() {
            loop {
                let fault = match self.sockets[index].receive() {
                    Received::Nothing => break,
                    Received::End => {
                        self.end.get_or_insert(End::HungUp);
                        break;
                    }
                    Received::Packet(packet, files) => match self.on_packet(&packet, files) {
                        Ok(()) => continue,
                        Err(why) => why,
                    },
                    Received::OtherVersion(theirs) => {
                        format!(
                            "it speaks protocol version {theirs} and we speak {PROTOCOL_VERSION}"
                        )
                    }
                    Received::Bad(refusal) => self.refuse(refusal),
                };
                self.end = Some(End::Broken(fault));
                return;
            }
        }
    }

    fn refuse(&self, refusal: Refusal) -> String {
        self.sockets[0].refuse(refusal);
        format!("this rank refused it: {}", refusal.reason())
    }

    fn on_packet(
        &mut self,
        packet: &Packet,
        mut files: Vec<OwnedFd>,
    ) -> std::result::Result<(), String> {
        if packet.kind == REFUSED {
            return Err(format!("it refused us: {}", Refusal::from_wire(packet.value).reason()));
        }
        if packet.kind == READY && self.greeting == Greeting::Early {
            self.greeting = Greeting::Due;
            return Ok(());
        }
        if !self.is_open() {
            let hello = Door::check(packet, files, &self.pass, packet.value == self.peer.into());
            self.welcome(hello.map_err(|refusal| self.refuse(refusal))?, None);
            return Ok(());
        }
        let is_new =
            self.segments.len() < MOST_SEGMENTS && !self.segments.contains_key(&packet.value);
        let file = files
            .pop()
            .filter(|_| packet.kind == SEGMENT && is_new && !self.pass.is_connection)
            .ok_or("it sent an unexpected packet")?;
        // Mapping frees the fd. If it fails, `map` tries again and has a caller to tell.
        let segment = Segment::map(file.as_fd())
            .map_or(TheirSegment::File(file), |s| TheirSegment::Mapped(Arc::new(s)));
        self.segments.insert(packet.value, segment);
        Ok(())
    }

    /// Queues the file of a segment, unless the peer has it.
    pub(crate) fn share(&mut self, segment: u32, memory: &Arc<dyn Memory>) {
        if self.sent.insert(segment) {
            self.unsent.push_back(Unsent::Segment(segment, memory.clone()));
        }
    }

    fn send_file(&self, key: u64, memory: &Arc<dyn Memory>) -> rustix::io::Result<()> {
        self.sockets[0].send(&Packet::new(SEGMENT, key), &[memory.file().ok_or(Errno::BADF)?])
    }

    /// Sends a file now or not at all, for a caller that can do without.
    pub(crate) fn give(&self, key: u64, memory: &Arc<dyn Memory>) -> Result<()> {
        match self.send_file(key, memory) {
            // A peer that has hung up is reported as lost by `poll`.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(system(format!("pass shared memory to rank {}", self.peer), error)),
        }
    }

    /// As `map`, for the last time.
    pub(crate) fn take(&mut self, key: u64) -> Result<Arc<dyn Memory>> {
        let memory = self.map(key);
        self.segments.remove(&key);
        memory
    }

    pub(crate) fn map(&mut self, key: u64) -> Result<Arc<dyn Memory>> {
        if !self.segments.contains_key(&key) {
            // The peer sent the file before it sent the key, so the file is in the socket.
            self.read_sockets();
        }
        let memory = match (self.segments.get(&key), &self.end) {
            (Some(TheirSegment::Mapped(memory)), _) => return Ok(memory.clone()),
            (Some(TheirSegment::File(file)), _) => Arc::new(Segment::map(file.as_fd())?),
            (None, Some(End::Broken(why))) => return Err(lost(self.peer, why)),
            (None, _) => return Err(lost(self.peer, "it named memory that it never shared")),
        };
        self.segments.insert(key, TheirSegment::Mapped(memory.clone()));
        Ok(memory)
    }

    /// Why the link ended, and whether the peer is beyond touching our memory.
    pub(crate) fn epitaph(&self) -> (&str, bool) {
        match (&self.end, &self.open) {
            (Some(End::Broken(why)), open) => (why, open.is_none()),
            (_, Some(open)) if open.incoming.has_left() => ("it disconnected", false),
            _ => ("its process ended", true),
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.outgoing.leave();
    }
}
