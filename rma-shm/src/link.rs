//! Everything that this endpoint holds for one peer.
//!
//! Each side sends one hello: on the socket that it dialled, or else on the one that it accepted.
//! When both dial at once, both sockets are kept, so there is no race to settle.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rma_core::error::{Result, lost, system};
use rma_core::memory::{Extent, Memory};
use rma_core::transport::{Landing, Mappable, Post, SHORT_FRAME, Usage};
use rma_core::{PROTOCOL_VERSION, Rank};
use rustix::io::Errno;

use crate::bell;
use crate::channel::{self, Incoming, Outgoing};
use crate::door::{Door, Hello, Pass};
use crate::packet::{Packet, REFUSED, Received, Refusal, SEGMENT, Socket};
use crate::segment::Segment;

/// Heaps grow geometrically, so no real one comes near this.
const MOST_SEGMENTS: usize = 1024;

pub(crate) struct Link {
    pub(crate) peer: Rank,
    secret: [u8; 32],
    outgoing: Outgoing,
    /// Present once the peer's hello has come.
    open: Option<Open>,
    /// The first is the one that we send on.
    sockets: Vec<Socket>,
    /// Kept until the engine has been told of the connection.
    pub(crate) mappable: Option<Box<Mappable>>,
    pub(crate) end: Option<End>,
    sent: BTreeSet<u32>,
    segments: BTreeMap<u64, TheirSegment>,
}

struct Open {
    incoming: Incoming,
    eventfd: OwnedFd,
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
    pub(crate) fn new(
        peer: Rank,
        outgoing: Outgoing,
        socket: Socket,
        door: &Door,
        pass: Pass,
    ) -> Result<Self> {
        match door.greet(&socket, &outgoing, &pass) {
            // Reading the socket tells why the peer hung up.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(error) => {
                // A bare hang-up would pass for our death.
                socket.refuse(Refusal::Limit);
                return Err(system(format!("greet rank {peer}"), error));
            }
        }
        let (sent, segments) = Default::default();
        Ok(Self {
            peer,
            secret: pass.secret,
            outgoing,
            open: None,
            sockets: vec![socket],
            mappable: None,
            end: None,
            sent,
            segments,
        })
    }

    /// A ring counts for the rank that writes it.
    pub(crate) fn count(&self, usage: &mut Usage) {
        let files =
            self.segments.values().filter(|segment| matches!(segment, TheirSegment::File(_)));
        usage.fds += 1 + self.sockets.len() + usize::from(self.open.is_some()) + files.count();
        usage.queues += 1;
        usage.bytes += channel::BYTES;
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(crate) fn welcome(&mut self, hello: Hello, socket: Option<Socket>) {
        self.sockets.extend(socket);
        let (we_cut, they_cut) = (self.outgoing.cut(), hello.incoming.cut());
        self.mappable = Some(Box::new(Mappable { board: hello.board, we_cut, they_cut }));
        self.open = Some(Open { incoming: hello.incoming, eventfd: hello.eventfd });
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
            let _ = rustix::io::write(&open.eventfd, &1u64.to_ne_bytes());
        }
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, head: &[u8], body: &[u8]) -> Post {
        if self.open.is_none() || !self.outgoing.ring.push(head, body) {
            return Post::Busy;
        }
        self.ring();
        Post::Done
    }

    /// Whether there is a frame, a connection or an end to report.
    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.incoming.ring.has_frame())
            || self.mappable.is_some()
            || self.end.is_some()
    }

    /// Copies the next frame out, and returns its length.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        frame: &mut [u8],
        landing: Option<&mut Landing<'_>>,
    ) -> Option<usize> {
        let landing = landing.filter(|landing| landing.peer == self.peer);
        match self.open.as_mut()?.incoming.ring.pop(&mut frame[..SHORT_FRAME], landing) {
            Ok(popped) => {
                let popped = popped?;
                if popped.made_room {
                    self.ring();
                }
                Some(popped.len)
            }
            Err(violation) => {
                self.end = Some(End::Broken(violation.0.into()));
                None
            }
        }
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
        if !self.is_open() {
            let hello = Door::check(packet, files, &self.secret, packet.value == self.peer.into());
            self.welcome(hello.map_err(|refusal| self.refuse(refusal))?, None);
            return Ok(());
        }
        let is_new =
            self.segments.len() < MOST_SEGMENTS && !self.segments.contains_key(&packet.value);
        let file = files
            .pop()
            .filter(|_| packet.kind == SEGMENT && is_new)
            .ok_or("it sent an unexpected packet")?;
        // Mapping frees the fd. If it fails, `map` tries again and has a caller to tell.
        let segment = Segment::map(file.as_fd())
            .map_or(TheirSegment::File(file), |s| TheirSegment::Mapped(Arc::new(s)));
        self.segments.insert(packet.value, segment);
        Ok(())
    }

    /// Sends the file behind `extent`, unless the peer has it.
    pub(crate) fn share(&mut self, extent: Extent<'_>) -> Result<()> {
        if !self.sent.contains(&extent.segment) {
            self.pass_file(extent.segment.into(), extent.memory)?;
            self.sent.insert(extent.segment);
        }
        Ok(())
    }

    pub(crate) fn pass_file(&self, key: u64, memory: &Arc<dyn Memory>) -> Result<()> {
        let packet = Packet::new(SEGMENT, key);
        match memory
            .file()
            .ok_or(Errno::BADF)
            .and_then(|file| self.sockets[0].send(&packet, &[file]))
        {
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
