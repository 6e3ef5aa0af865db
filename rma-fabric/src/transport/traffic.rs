//! Sends messages and transfers over links, and turns completions into events.

use rma_core::Rank;
use rma_core::error::{Cause, Result, lost};
use rma_core::transport::{Event, Landing, Post};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{FabricTransport, LARGEST_PIECE, SHORTEST_NAP};
use crate::ear::Heard;
use crate::link::{Link, Phase, Route};
use crate::ofi::{Completion, Rails, Refused, STAMP, Work};

/// What one peer may have with the provider, so that a small operation never waits behind many bytes.
const BYTES_PER_PEER: usize = 4 * LARGEST_PIECE;
/// Completions that are no event, taken in one poll.
const COMPLETIONS_PER_POLL: usize = 64;
/// A queue that is never empty holds up joining and parting for no more than this many.
const COMPLETIONS_PER_SETTLING: u64 = 1024;

/// Starts every message. Anybody can send to a libfabric address, but only a member knows the token.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Stamp {
    sender: u64,
    token: u64,
}

const _: () = assert!(size_of::<Stamp>() == STAMP);

impl Stamp {
    /// Whether its message is sure to be reported as a frame of `peer`.
    fn is_of_open(&self, peer: Rank, link: &Link) -> bool {
        let is_open = link.is_open && link.route.is_some() && !link.is_cut();
        is_open && self.sender == u64::from(peer) && self.token == link.token
    }
}

impl FabricTransport {
    /// Posts an operation that transfers `bytes`, if the link has room for it.
    #[inline]
    pub(super) fn post(
        &mut self,
        peer: Rank,
        rail: usize,
        bytes: usize,
        post: impl FnOnce(&mut Rails, Route) -> std::result::Result<Post, Refused>,
    ) -> Result<Post> {
        let rails = self.rails.as_mut().expect("it is taken only by `drop`");
        let has_room = |link: &&mut Box<Link>| {
            rails.ports()[rail].has_room(link.posts) && link.bytes + bytes <= BYTES_PER_PEER
        };
        let Some(link) = self.links.get_mut(peer).filter(has_room) else { return Ok(Post::Busy) };
        // One that is ending is busy until the engine hears why.
        let (Phase::Joined, Some(route)) = (&link.phase, link.route) else { return Ok(Post::Busy) };
        self.ear.reset();
        match post(rails, route) {
            Ok(Post::InFlight) => {
                (link.posts, link.bytes) = (link.posts + 1, link.bytes + bytes);
                self.nap = SHORTEST_NAP;
                Ok(Post::InFlight)
            }
            Ok(post) => Ok(post),
            Err(refused) => self.on_refused(peer, rail, refused).map(|()| Post::Busy),
        }
    }

    #[cold]
    fn on_refused(&mut self, peer: Rank, rail: usize, refused: Refused) -> Result<()> {
        match refused {
            Refused::ForNow => {
                self.is_refused = true;
                if !self.is_retrying {
                    self.bell.ring();
                }
            }
            Refused::ForGood(why) => {
                self.fail(peer, self.on_path(rail, &format!("libfabric cannot reach it: {why}")))
            }
            Refused::Locally(error) => return Err(error),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn send_message(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        let Some(sender) = self.links.get(peer).map(|link| link.alias.into()) else {
            return Post::Busy;
        };
        let send = |rails: &mut Rails, Route { address, token }| {
            rails.port(0).send(address, peer, [Stamp { sender, token }.as_bytes(), head, body])
        };
        match self.post(peer, 0, 0, send) {
            Ok(Post::Done | Post::InFlight) => {
                self.link(peer).sent += 1;
                self.plan_ping(peer);
                Post::Done
            }
            _ => Post::Busy,
        }
    }

    #[inline]
    pub(super) fn next_event(
        &mut self,
        frame: &mut [u8],
        mut landing: Option<&mut Landing<'_>>,
    ) -> Option<Event> {
        if let Some((peer, bytes)) = self.held.take() {
            frame[..bytes.len()].copy_from_slice(&bytes);
            return Some(Event::Frame { peer, len: bytes.len() });
        }
        for _ in 0..COMPLETIONS_PER_POLL {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            let rails = self.rails.as_mut().expect("it is taken only by `drop`");
            self.bell.on_poll(rails.wait_fds());
            let heard = if self.is_in_use { self.ear.listen(rails) } else { Heard::Silence };
            let completion = if heard == Heard::Silence { Ok(None) } else { rails.next() };
            let event = match completion {
                Ok(None) => return self.on_nothing(heard),
                Ok(Some(Completion::Message(message))) => Stamp::read_from_prefix(message)
                    .ok()
                    .map(|(stamp, bytes)| {
                        let is_from = |peer| {
                            self.links.get(peer).is_some_and(|link| stamp.is_of_open(peer, link))
                        };
                        let landing = landing.as_mut().filter(|landing| is_from(landing.peer));
                        let left = landing.map_or(bytes, |landing| landing.take(bytes));
                        frame[..left.len()].copy_from_slice(left);
                        (stamp, bytes.len())
                    })
                    .and_then(|(stamp, len)| self.on_message(stamp, &frame[..len])),
                Ok(Some(Completion::Ended(work, outcome))) => self.on_ended(work, outcome),
                Ok(Some(Completion::Unclaimed(why))) => self.on_unclaimed(&why),
                Err(why) => {
                    Some(Event::Failed(Cause::Limit(format!("libfabric has failed: {why}")).into()))
                }
            };
            // Whoever took it may stop polling with more to take, or with a post to retry.
            self.bell.ring();
            self.ear.reset();
            self.nap = SHORTEST_NAP;
            self.completions += 1;
            if self.completions.is_multiple_of(COMPLETIONS_PER_SETTLING) {
                self.retry_links(false);
            }
            if event.is_some() {
                return event;
            }
        }
        None
    }

    #[inline]
    fn on_message(&mut self, stamp: Stamp, bytes: &[u8]) -> Option<Event> {
        let peer = Rank::try_from(stamp.sender).ok()?;
        let link = self.links.get_mut(peer).filter(|link| link.token == stamp.token)?;
        link.route?;
        link.received += 1;
        if link.is_cut() {
            return None;
        }
        if link.is_open {
            return (!bytes.is_empty()).then_some(Event::Frame { peer, len: bytes.len() });
        }
        link.is_open = true;
        if matches!(link.phase, Phase::Joined) {
            link.audit = None;
        }
        // With no order on the fabric, a frame can overtake the probe.
        self.held = (!bytes.is_empty()).then(|| (peer, bytes.into()));
        if link.sent == 0 {
            link.owes_probe = true;
            self.retry_later(peer);
            self.probe(peer);
        }
        self.tend_connection(peer);
        Some(Event::Connected { peer, mappable: None })
    }

    #[inline]
    fn on_ended(
        &mut self,
        work: Work,
        outcome: std::result::Result<(), Box<str>>,
    ) -> Option<Event> {
        let (Work { peer, transfer, is_read, rail }, link) = (work, self.link(work.peer));
        link.posts -= 1;
        link.on_path_ended(work);
        link.bytes -= transfer.map_or(0, |(_, len)| len);
        link.transfers += u64::from(transfer.is_some() && outcome.is_ok());
        if is_read {
            link.reads.on_ended();
        }
        // Keys and ranges are checked at the origin, so it is the connection that has failed.
        let result = outcome.map_err(|why| {
            let why = self.on_path(
                rail,
                &format!("its connection has failed, as when a process ends: {why}"),
            );
            self.fail(peer, &*why);
            lost(peer, why)
        });
        let (id, _) = transfer?;
        Some(Event::Completed { id, result: result.and_then(|()| self.vouch_for_transfer(peer)) })
    }

    /// A message to or from any peer may be lost, and only counting them can tell.
    #[cold]
    fn on_unclaimed(&mut self, why: &str) -> Option<Event> {
        rma_core::log!(debug, why, "an operation failed that libfabric does not name");
        self.for_each_peer(Self::ping);
        None
    }

    fn probe(&mut self, peer: Rank) {
        if self.link(peer).owes_probe && self.send_message(peer, &[], &[]) == Post::Done {
            self.link(peer).owes_probe = false;
        }
    }

    #[inline]
    fn on_nothing(&mut self, heard: Heard) -> Option<Event> {
        let rails = self.rails.as_mut().expect("it is taken only by `drop`");
        let traffic = self.ear.was_traffic(heard, rails).then_some(Event::Traffic);
        if self.to_retry.is_empty() {
            traffic
        } else {
            self.retry_links(true);
            self.events.pop_front().or(traffic)
        }
    }

    /// Takes the steps that wait for the queue to be drained. Short of that, a link parts only if
    /// it is overdue and has had no message since the last time.
    #[cold]
    fn retry_links(&mut self, is_drained: bool) {
        for peer in std::mem::take(&mut self.to_retry) {
            self.probe(peer);
            let link = self.link(peer);
            let seen = link.overdue_at.as_mut().map(|seen| std::mem::replace(seen, link.received));
            let (may_part, owes_probe) =
                (is_drained || seen == Some(link.received), link.owes_probe);
            if !may_part || self.go_on_parting(peer) || owes_probe {
                self.to_retry.insert(peer);
            }
        }
    }
}
