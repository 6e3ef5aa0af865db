//! The launcher's ends of the ranks' sockets. Nothing here waits for a rank.
//!
//! A lifeline first becomes readable when its rank leaves or dies, so the order of those events is
//! the order of departure, however late the launcher gets to see them.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, Result};

use super::events::{Events, Source};
use super::exchange::Exchange;
use crate::Leave;
use crate::socket::{self, Received, Wait};
use crate::wire::{MAX_PACKET, Reply, Request};

enum Link {
    Unjoined { door: OwnedFd },
    Joined(Joined),
    Down,
}

struct Joined {
    calls: OwnedFd,
    lifeline: OwnedFd,
    /// How many of the exchange's notices the rank has been sent.
    notified: usize,
    /// The lifeline is full, and watched for room.
    congested: bool,
    closed: bool,
}

/// What the supervisor needs to know, in order.
pub enum News {
    /// Peers may fail from now on because of this rank. Can repeat.
    Departed(u32),
    /// The rank broke the protocol and was disconnected.
    Malformed(u32),
}

pub struct Links {
    links: Vec<Link>,
    exchange: Exchange,
    news: Vec<News>,
    buffer: Vec<u8>,
}

impl Links {
    pub fn new(size: u32) -> Self {
        let exchange = Exchange::new(size);
        Self { links: vec![], exchange, news: vec![], buffer: vec![0; MAX_PACKET] }
    }

    /// Adds the next rank, and gives the end of its door that it is to inherit.
    pub fn add(&mut self, events: &Events) -> Result<OwnedFd> {
        let (door, theirs) = socket::pair()?;
        events.add(&door, Source::Door(self.links.len() as u32))?;
        self.links.push(Link::Unjoined { door });
        Ok(theirs)
    }

    pub fn on_ready(&mut self, source: Source, events: &Events) -> Result<()> {
        match source {
            Source::Door(rank) => self.read_door(rank, events)?,
            Source::Calls(rank) => self.read_call(rank, events),
            Source::Lifeline(rank) => self.read_lifeline(rank, events),
            Source::Other => {}
        }
        Ok(())
    }

    pub fn disconnect(&mut self, rank: u32, events: &Events) {
        let closed = match mem::replace(&mut self.links[rank as usize], Link::Down) {
            Link::Down => return,
            Link::Unjoined { door } => {
                events.close(door);
                false
            }
            Link::Joined(joined) => {
                let last = match socket::receive(&joined.lifeline, &mut self.buffer, Wait::No) {
                    Received::Packet(packet) => Leave::decode(packet),
                    Received::Nothing | Received::Closed => None,
                };
                if let Some(how) = last {
                    self.exchange.on_leave(rank, how);
                }
                events.close(joined.calls);
                events.close(joined.lifeline);
                joined.closed || last == Some(Leave::Closed)
            }
        };
        if !closed {
            self.news.push(News::Departed(rank));
        }
        self.exchange.on_disconnect(rank);
    }

    /// Sends the notices and replies that are due, and gives the news since the last call.
    pub fn flush(&mut self, events: &Events) -> Result<Vec<News>> {
        loop {
            self.send_notices(events)?;
            let replies = self.exchange.take_replies();
            if replies.is_empty() {
                return Ok(mem::take(&mut self.news));
            }
            for (rank, reply) in replies {
                let Link::Joined(joined) = &self.links[rank as usize] else { continue };
                if let Reply::Broken { rank: absent } = reply {
                    self.news.push(News::Departed(absent));
                }
                match socket::send(&joined.calls, &reply.encode(), Wait::No) {
                    // A dead rank is disconnected when its turn in the event queue comes.
                    Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
                    // A rank that reads each reply before its next call always has room.
                    Err(Errno::AGAIN) => self.expel(rank, events),
                    Err(errno) => return Err(errno),
                }
            }
        }
    }

    fn send_notices(&mut self, events: &Events) -> Result<()> {
        for (rank, link) in (0..).zip(&mut self.links) {
            let Link::Joined(joined) = link else { continue };
            let mut congested = false;
            for gone in &self.exchange.notices()[joined.notified..] {
                if gone.rank != rank {
                    match socket::send(&joined.lifeline, &gone.encode(), Wait::No) {
                        Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
                        Err(Errno::AGAIN) => {
                            congested = true;
                            break;
                        }
                        Err(errno) => return Err(errno),
                    }
                }
                joined.notified += 1;
            }
            if mem::replace(&mut joined.congested, congested) != congested {
                events.watch_room(&joined.lifeline, Source::Lifeline(rank), congested)?;
            }
        }
        Ok(())
    }

    fn read_door(&mut self, rank: u32, events: &Events) -> Result<()> {
        let Link::Unjoined { door } = &self.links[rank as usize] else { return Ok(()) };
        match socket::receive(door, &mut self.buffer, Wait::No) {
            Received::Nothing => {}
            Received::Closed => self.disconnect(rank, events),
            Received::Packet(packet) if Request::decode(packet) == Some(Request::Join) => {
                let (calls, their_calls) = socket::pair()?;
                let (lifeline, their_lifeline) = socket::pair()?;
                events.add(&calls, Source::Calls(rank))?;
                events.add(&lifeline, Source::Lifeline(rank))?;
                match socket::send_fds(door, [their_calls.as_fd(), their_lifeline.as_fd()]) {
                    // If the rank is dead, the new sockets report it.
                    Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
                    Err(errno) => return Err(errno),
                }
                let joined =
                    Joined { calls, lifeline, notified: 0, congested: false, closed: false };
                let before = mem::replace(&mut self.links[rank as usize], Link::Joined(joined));
                if let Link::Unjoined { door } = before {
                    events.close(door);
                }
            }
            Received::Packet(_) => self.expel(rank, events),
        }
        Ok(())
    }

    fn read_call(&mut self, rank: u32, events: &Events) {
        let Link::Joined(joined) = &self.links[rank as usize] else { return };
        match socket::receive(&joined.calls, &mut self.buffer, Wait::No) {
            Received::Nothing => {}
            Received::Closed => self.disconnect(rank, events),
            Received::Packet(packet) => {
                if !Request::decode(packet).is_some_and(|call| self.exchange.on_request(rank, call))
                {
                    self.expel(rank, events);
                }
            }
        }
    }

    fn read_lifeline(&mut self, rank: u32, events: &Events) {
        let Link::Joined(joined) = &mut self.links[rank as usize] else { return };
        match socket::receive(&joined.lifeline, &mut self.buffer, Wait::No) {
            Received::Nothing => {}
            Received::Closed => self.disconnect(rank, events),
            Received::Packet(packet) => {
                let Some(how) = Leave::decode(packet) else { return self.expel(rank, events) };
                match how {
                    // Ranks close together in no meaningful order, and that fails no peer.
                    Leave::Closed => joined.closed = true,
                    Leave::Early { .. } => self.news.push(News::Departed(rank)),
                }
                self.exchange.on_leave(rank, how);
            }
        }
    }

    fn expel(&mut self, rank: u32, events: &Events) {
        self.news.push(News::Malformed(rank));
        self.disconnect(rank, events);
    }
}
