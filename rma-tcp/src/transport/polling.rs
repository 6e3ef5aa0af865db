//! Moves bytes on the links that are ready, and turns what arrives into events.
//!
//! Each ready link gets one write and one read in its turn, so one peer's backlog never delays another.

use std::mem::{MaybeUninit, take};
use std::os::fd::AsFd;

use rma_core::error::{Violation, lost};
use rma_core::stream::{Arrival, HEAD};
use rma_core::transport::{Event, Landing};
use rma_core::{Rank, lane};
use rma_net::socket::{is_hang_up, why_silent};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};

use super::TcpTransport;
use crate::stream::End;

impl TcpTransport {
    /// `None` means that the inbox has no whole record, so the epoll set shows all that is left to do.
    #[inline]
    pub(super) fn next_event(
        &mut self,
        frame: &mut [u8],
        mut landing: Option<&mut Landing<'_>>,
    ) -> Option<Event> {
        if let Some((_, event)) = self.events.pop_front() {
            return Some(event);
        } else if self.peers.is_empty() {
            return None;
        }
        self.bell.on_poll(Some(self.sockets.as_fd()));
        if !self.inbox.unread().is_empty()
            && let Some(event) = self.take_record(frame, landing.as_deref_mut())
        {
            return Some(event);
        }
        if self.ready.is_empty() {
            self.find_ready();
        }
        while let Some((peer, flags)) = self.ready.pop_front() {
            let Some(link) = self.links.get_mut(peer) else { continue };
            let has_written = flags.contains(EventFlags::OUT) && link.flush();
            match if flags == EventFlags::OUT { Ok(false) } else { self.read(peer) } {
                Ok(true) => match self.take_record(frame, landing.as_deref_mut()) {
                    // An event for a part of a frame would end the spin of the receive that the frame can land in.
                    None if !has_written && self.inbox.unread().len() >= HEAD => {}
                    event => return event.or(Some(Event::Traffic)),
                },
                Ok(false) if has_written => return Some(Event::Traffic),
                Ok(false) => {}
                Err(why) => return Some(self.lose(peer, why)),
            }
        }
        None
    }

    #[inline]
    fn find_ready(&mut self) {
        // With one link, asking epoll first would only add a system call.
        if let [only] = self.peers[..] {
            return self.ready.push_back((only, EventFlags::IN | EventFlags::OUT));
        }
        let mut room = [MaybeUninit::uninit(); 64];
        if let Ok((ready, _)) = epoll::wait(&self.sockets, &mut room, Some(&Timespec::default())) {
            self.ready.extend(ready.iter().map(|event| (event.data.u64() as Rank, event.flags)));
        }
    }

    #[inline]
    fn read(&mut self, peer: Rank) -> Result<bool, End> {
        if self.reader != Some(peer) {
            let theirs = self.links.get_mut(peer).map(|link| take(&mut link.unread));
            let unread = self.inbox.exchange(theirs.unwrap_or_default());
            if let Some(link) = self.reader.replace(peer).and_then(|last| self.links.get_mut(last))
            {
                link.unread = unread;
            }
        }
        self.links.get_mut(peer).map_or(Ok(false), |link| link.read(&mut self.inbox))
    }

    /// Handles the records in the inbox until one is an event, and sends the answers that they have caused.
    #[inline]
    fn take_record(
        &mut self,
        frame: &mut [u8],
        landing: Option<&mut Landing<'_>>,
    ) -> Option<Event> {
        let peer = self.reader?;
        let link = self.links.get_mut(peer)?;
        if !link.is_announced {
            link.flush();
            // Records may have come with the end of the handshake, so there is an event in any case.
            let is_open = !link.stream.is_handshaking();
            let event = is_open.then(|| self.announce(peer).unwrap_or(Event::Traffic));
            self.watch(peer);
            return event;
        }
        let (mut unread, had_output) = (self.inbox.unread(), link.has_output());
        let mut invitation = None;
        let event = match link.channel.take(&mut unread) {
            Ok(Some(Arrival::Frame(_))) if lane::is_remote_lane(peer) => {
                return Some(broken(peer, Violation("it sent a frame on a further rail")));
            }
            Ok(arrival) => {
                if let Some(Arrival::Frame(bytes)) = arrival {
                    let landing = landing.filter(|landing| landing.peer == peer);
                    let left = landing.map_or(bytes, |landing| landing.take(bytes));
                    frame[..left.len()].copy_from_slice(left);
                } else if let Some(Arrival::Rail(rail, door)) = arrival {
                    invitation = Some((rail as usize, door));
                }
                arrival.map(|arrival| arrival.into_event(lane::rank_of(peer)))
            }
            Err(violation) => return Some(broken(peer, violation)),
        };
        self.inbox.keep_last(unread.len());
        if !had_output && link.has_output() {
            link.flush();
            self.watch(peer);
        }
        // TLS has bytes of its own to send at times.
        self.links.get_mut(peer)?.update_interest();
        invitation.into_iter().for_each(|(rail, door)| self.on_invited(peer, rail, door));
        event
    }

    /// The engine answers a loss with a disconnect.
    #[cold]
    fn lose(&mut self, peer: Rank, why: End) -> Event {
        const GONE: &str = "it has gone, or has disconnected this rank";
        let failure = self.links.get_mut(peer).map(|link| &*link.failure.get_or_insert(why));
        let fault = match failure {
            Some(End::Fault(why)) => Ok(why.clone()),
            Some(&End::Socket(Some(error))) if !is_hang_up(Some(error)) => {
                Ok(why_silent(self.membership.timeout, error))
            }
            Some(End::Rail(why)) => Err(format!("{GONE}; or else {why}")),
            _ => Err(GONE.into()),
        };
        if lane::is_remote_lane(peer) {
            self.lose_rail(
                peer,
                fault.as_deref().unwrap_or("its connection was closed"),
                fault.is_err(),
            );
            return Event::Traffic;
        }
        let why = fault.map_or_else(|gone| gone, |why| self.on_path(peer, &why));
        Event::Lost { peer, error: lost(peer, why), silent: false }
    }
}

#[cold]
fn broken(link: Rank, violation: Violation) -> Event {
    let peer = lane::rank_of(link);
    Event::Lost { peer, error: violation.by(peer), silent: false }
}
