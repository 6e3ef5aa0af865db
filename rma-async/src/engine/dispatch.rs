//! Takes events from the transports and hands each to its protocol.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rma_core::error::Violation;
use rma_core::matching::Tag;
use rma_core::transport::{Event, Sleep};
use rma_core::wire::{self, Frame, Header, status};
use rma_core::{Rank, lane};

use super::link::Status;
use super::lock::Kick;
use super::op::{Step, Work};
use super::send::refusal;
use super::{NETWORK, State};

/// Events handled in one turn, so that a flood does not keep the lock for ever.
const EVENTS_PER_TURN: usize = 64;
/// A thread that leaves a region or opens a stripe lock rings no bell, so what waits for one looks this often.
const HAZARD_RECHECK: Duration = Duration::from_millis(1);

impl State {
    /// Handles at most one event, and tells whether there was one.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        self.next_event(NETWORK).map(|event| self.handle(event)).is_some()
    }

    #[inline(never)]
    pub(super) fn handle(&mut self, event: Event) {
        self.on_event(event);
        self.nudge_close();
        self.settle();
    }

    /// Looks again at whatever waits for something that comes as no event.
    #[inline(always)]
    pub(crate) fn tend(&mut self) {
        if !self.blocked.is_empty() || self.is_watching() || self.closing.is_some() {
            if !self.stalled.is_empty() {
                self.retry_stalled();
            }
            self.retry_blocked();
            self.recheck_hazards();
            self.recheck_drains();
            self.nudge_close();
        }
        if self.shortage.has_waiters() {
            self.announce_room();
        }
        self.settle();
    }

    #[inline(always)]
    fn is_watching(&self) -> bool {
        self.regions.is_watching() || self.windows.is_watching() || !self.stalled.is_empty()
    }

    /// Does a bounded amount of whatever can be done, and tells whether there was any event.
    pub(crate) fn turn(&mut self) -> bool {
        let events = (0..EVENTS_PER_TURN).take_while(|_| self.poll()).count();
        self.return_idle_leases();
        self.check_deadlines();
        self.tend();
        events > 0
    }

    /// Tells whether there is traffic that may bring no event.
    pub(crate) fn service(&mut self) -> bool {
        self.check_deadlines();
        self.transports.get_mut(NETWORK).is_some_and(|transport| transport.service())
    }

    /// How long the progress task may sleep before something falls due.
    pub(crate) fn until_next_timer(&self) -> Option<Duration> {
        let due = self.idle_check.due.into_iter().chain(self.outside.next_deadline()).min();
        due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// Asks to be woken by any news, and looks once more.
    pub(crate) fn arm(&mut self) -> Sleep {
        let sleep =
            self.transports.iter_mut().map(|transport| transport.arm()).min().unwrap_or(Sleep::No);
        if self.turn() {
            Sleep::No
        } else if self.is_watching() {
            sleep.min(Sleep::AtMost(HAZARD_RECHECK))
        } else {
            sleep
        }
    }

    /// Has the next frame wake the progress task, even if that believes the program to be polling.
    pub(super) fn ask_for_interrupt(&mut self) {
        if self.arm() == Sleep::No {
            self.kick(Kick::IfAsleep);
        }
    }

    /// Whether transfers that are not copied through a mapping take a core all the same.
    pub(crate) fn moves_in_software(&self) -> bool {
        self.transports.get(NETWORK).is_some_and(|transport| transport.is_software())
    }

    pub(crate) fn wait_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.transports.iter().filter_map(|transport| transport.wait_fd())
    }

    #[inline(always)]
    pub(super) fn next_event(&mut self, transport: usize) -> Option<Event> {
        self.transports.get_mut(transport)?.poll(&mut self.frame)
    }

    pub(super) fn on_event(&mut self, event: Event) {
        match event {
            Event::Frame { peer, len } => self.on_frame(peer, len),
            Event::Connected { peer, mappable } => self.on_connected(peer, mappable.map(|it| *it)),
            Event::Completed { id, result } => {
                result.as_ref().err().inspect(|error| self.report_if_lost(error));
                self.on_piece_done(id, result)
            }
            Event::Lost { peer, error, silent } => self.on_lost(peer, error, silent),
            Event::Parted => {
                self.recheck_lingering();
                self.plan_sweep();
            }
            Event::Traffic => self.turns.on_traffic(),
            Event::Failed(error) => self.go_down(error),
        }
    }

    fn on_frame(&mut self, peer: Rank, len: usize) {
        if !lane::is_remote_lane(peer) {
            self.last_sender = peer;
        }
        let frame = std::mem::take(&mut self.frame);
        if let Err(violation) = self.on_bytes(peer, &frame[..len]) {
            self.expel(peer, violation);
        }
        self.frame = frame;
    }

    #[cold]
    pub(crate) fn expel(&mut self, peer: Rank, violation: Violation) {
        self.on_lost(peer, violation.by(peer), false);
    }

    fn on_bytes(&mut self, peer: Rank, bytes: &[u8]) -> Result<(), Violation> {
        let Some(link) =
            self.links.get_mut(peer).filter(|link| matches!(link.status, Status::Open))
        else {
            return Ok(());
        };
        let (header, rest) = Header::split(bytes)?;
        if !link.order.admit(header.sequence, bytes)? {
            return Ok(());
        }
        self.dispatch(peer, header.kind, rest)?;
        // Losing a peer empties this queue.
        while let Some(bytes) = self.link(peer).order.take_due() {
            let (header, rest) = Header::split(&bytes)?;
            self.dispatch(peer, header.kind, rest)?;
        }
        Ok(())
    }

    pub(super) fn dispatch(
        &mut self,
        peer: Rank,
        kind: u32,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (frame, payload) = Frame::decode(kind, bytes)?;
        if tracing::level_enabled!(tracing::Level::TRACE) {
            rma_core::log!(trace, rank = self.rank, peer, kind = frame.name(), "frame");
        }
        if lane::is_remote_lane(peer) && !matches!(frame, Frame::Packed(_) | Frame::Goodbye(_)) {
            return Err(Violation("one of its lanes sent what is no packet"));
        }
        if self.is_outsider(peer) && frame.is_for_members() {
            return Err(Violation("it spoke for a job that it is not in"));
        }
        if frame.culprit() >= self.size {
            return Err(Violation("it blamed a rank that does not exist"));
        }
        if frame.is_reply() {
            self.link(peer).outbox.request_credit.refund(1)?;
            self.stir(peer);
        }
        let queued = self.link(peer).outbox.control.len();
        match frame {
            Frame::Eager(eager) => self.on_eager(peer, eager, payload)?,
            Frame::Brief(wire::Brief { tag, element }) => {
                let tag = Tag { value: tag, world: self.link(peer).world };
                self.on_eager(peer, wire::Eager { tag, element }, payload)?
            }
            Frame::Notify(notify) => self.on_notify(peer, notify.tag)?,
            Frame::LastNotify(notify) => self.on_last_notify(peer, notify.tag)?,
            Frame::InlinePut(carry) => self.on_carry(peer, carry, payload)?,
            Frame::Announce(announce) => self.on_announce(peer, announce)?,
            Frame::Finished(finished) => self.on_finished(peer, finished)?,
            Frame::Deliver(deliver) => self.on_deliver(peer, deliver)?,
            Frame::Sealed(sealed) => self.on_sealed(peer, sealed),
            Frame::Credit(credit) => {
                self.link(peer).outbox.on_credit(credit)?;
                self.stir(peer);
            }
            Frame::Want(want) => self.on_want(peer, want)?,
            Frame::Unwant(unwant) => self.on_unwant(peer, unwant),
            Frame::Attach(attach) => self.on_attach(peer, attach),
            Frame::Attached(attached) => self.on_attached(peer, attached)?,
            Frame::Grant(grant) => self.on_grant(peer, grant.region)?,
            Frame::Revoke(revoke) => self.on_revoke(peer, revoke.region),
            Frame::Drained(drained) => self.on_drained(peer, drained.region),
            Frame::Packed(packed) => self.on_packed(peer, packed, payload)?,
            Frame::Piggyback(rider) => self.on_rider(peer, rider, payload)?,
            Frame::Unpacked(unpacked) => self.on_unpacked(peer, unpacked, payload)?,
            Frame::Answer(answer) => self.on_answer(peer, answer)?,
            Frame::Lease(lease) => self.on_lease(peer, lease)?,
            Frame::Leased(leased) => self.on_leased(peer, leased.region)?,
            Frame::LeaseRefused(refused) => self.on_lease_refused(peer, refused)?,
            Frame::Zero(scrub) => self.on_scrub(peer, scrub)?,
            Frame::Returned(returned) => self.on_returned(peer, returned)?,
            Frame::Zeroed(scrubbed) => self.on_scrubbed(peer, scrubbed)?,
            Frame::Release(release) => self.on_release(peer, release.lease)?,
            Frame::Room(_) => self.on_room(peer),
            Frame::Recall(_) => self.on_recall(peer),
            Frame::Offer(offer) => self.on_offer(peer, offer)?,
            Frame::Signal(signal) => self.on_signal(peer, signal)?,
            Frame::Stream(stream) => self.on_stream(peer, stream, payload)?,
            Frame::Quiet(_) => self.on_quiet(peer)?,
            Frame::CollectiveHeader(header) => self.on_header(peer, header, payload)?,
            Frame::Broken(broken) => self.on_broken(peer, broken),
            Frame::Subscribe(heed) => self.on_heed(peer, heed.world),
            Frame::Leave(farewell) => self.on_farewell(peer, farewell),
            Frame::Watch(_) => self.on_watch(),
            Frame::Suspect(news) => self.on_suspect(news)?,
            Frame::Closing(_) => self.on_closing(peer),
            Frame::Sweep(sweep) => self.link(peer).heard_sweep = sweep,
            Frame::Goodbye(goodbye) => self.on_goodbye(peer, goodbye),
            Frame::Seek(wire::Seek { window })
            | Frame::Found(wire::Found { window, .. })
            | Frame::Left(wire::Left { window, .. })
            | Frame::Post(wire::Post { window, .. })
            | Frame::Complete(wire::Complete { window, .. })
            | Frame::Lock(wire::Lock { window, .. })
            | Frame::Unlock(wire::Unlock { window, .. })
            | Frame::Verdict(wire::Verdict { window, .. })
            | Frame::Slot(wire::Slot { window, .. }) => {
                self.on_window_frame(peer, window, frame)?
            }
        }
        let outbox = &mut self.link(peer).outbox;
        outbox.responses += outbox.control.len().saturating_sub(queued);
        outbox.check_replies()
    }

    /// The answer to a carried put, or the refusal of an attach.
    pub(super) fn on_answer(&mut self, peer: Rank, answer: wire::Answer) -> Result<(), Violation> {
        let is_ok = answer.status == status::OK;
        let id = self.answered_by(peer, answer.op).filter(|&id| match self.ops[id].work {
            Work::OneSided { step, .. } => step == Step::Carried,
            Work::Attach { .. } => !is_ok,
            _ => false,
        });
        let id = id.ok_or(Violation("it answered what was not asked"))?;
        self.complete(id, if is_ok { Ok(()) } else { Err(refusal(peer, answer.status)) });
        Ok(())
    }
}
