//! Hands each event of a transport, and each frame, to its service.

use std::mem::take;

use rma_core::error::{Checked, Violation};
use rma_core::transport::Event;
use rma_core::wire::{self, Frame, Header};
use rma_core::{Rank, lane};

use super::Driver;
use super::loss::{on_closing, on_goodbye};
use crate::engine::base::LinkId;

pub(super) fn on_event(driver: &mut Driver, event: Event) {
    match event {
        Event::Frame { peer, len } => {
            if !lane::is_remote_lane(peer) {
                driver.base.last_sender = peer;
            }
            let bytes = take(&mut driver.base.frame);
            if let Err(violation) = on_bytes(driver, peer, &bytes[..len]) {
                driver.base.expel(peer, violation);
            }
            driver.base.frame = bytes;
        }
        Event::Connected { peer, mappable } => {
            let route = driver.base.links.routes.polled();
            if driver.base.on_connected(peer, route, mappable.map(|it| *it)) {
                driver.regions().on_connected(peer);
                driver.connections().on_connected(peer);
            }
        }
        Event::Completed { id, result } => {
            result.as_ref().err().inspect(|error| driver.base.report_if_lost(error));
            driver.rma().on_piece_done(id, result)
        }
        Event::Lost { peer, error, silent } => {
            // A peer that has our goodbye cuts the link, which is no reason to retire memory.
            let is_finished = driver.shutdown().have_all_closed()
                && driver.base.links.get(peer).is_none_or(|link| link.neighbour.is_none());
            driver.base.on_lost(peer, error, silent || is_finished);
        }
        Event::Parted => {
            driver.regions().recheck_lingering();
            driver.connections().plan_forgetting();
        }
        Event::Traffic => driver.base.has_traffic = true,
        Event::Failed(error) => driver.shutdown().go_down(error),
    }
}

/// Dispatches a frame in its turn, and those that came early and were waiting for it.
fn on_bytes(driver: &mut Driver, peer: Rank, bytes: &[u8]) -> Checked {
    let Some(link) = driver.base.links.find(peer).filter(|&link| driver.base.links[link].is_open())
    else {
        return Ok(());
    };
    driver.base.links[link].counts.on_received(bytes.len());
    let (header, rest) = Header::split(bytes)?;
    if !driver.base.links[link].order.admit(header.sequence, bytes)? {
        return Ok(());
    }
    check_and_dispatch(driver, link, header.kind, rest)?;
    // Each frame must find the work of the last one done. Losing the peer empties this queue.
    while let Some(bytes) = driver.base.links[link].order.take_due() {
        driver.handle_upcalls();
        let (header, rest) = Header::split(&bytes)?;
        if driver.base.links[link].is_open() {
            check_and_dispatch(driver, link, header.kind, rest)?;
        }
    }
    Ok(())
}

fn check_and_dispatch(driver: &mut Driver, link: LinkId, kind: u32, bytes: &[u8]) -> Checked {
    let (base, (frame, payload)) = (&mut driver.base, Frame::decode(kind, bytes)?);
    let peer = base.links[link].peer;
    if tracing::level_enabled!(tracing::Level::TRACE) {
        rma_core::log!(trace, rank = base.rank, peer, kind = frame.name(), "frame");
    }
    if lane::is_remote_lane(peer) && !matches!(frame, Frame::Packed(_) | Frame::Goodbye(_)) {
        return Err(Violation("one of its lanes sent what is no packet"));
    } else if base.is_outsider(peer) && frame.is_for_members() {
        return Err(Violation("it spoke for a job that it is not in"));
    } else if frame.culprit() >= base.size {
        return Err(Violation("it blamed a rank that does not exist"));
    }
    if frame.is_reply() {
        base.links[link].outbox.request_credit.refund(1)?;
        base.mark_dirty(peer);
    }
    let queued = base.links[link].outbox.queued_control();
    dispatch(driver, peer, frame, payload)?;
    use Frame::*;
    if matches!(frame, Packed(_) | Piggyback(_) | InlinePut(_) | Revoke(_) | Poke(_)) {
        driver.messages().recheck_words();
    }
    driver.base.links[link].outbox.check_responses(queued)
}

#[inline(always)]
fn dispatch(driver: &mut Driver, peer: Rank, frame: Frame, payload: &[u8]) -> Checked {
    match frame {
        Frame::Attach(attach) => driver.regions().on_attach(peer, attach),
        Frame::Attached(it) => driver.regions().on_attached(peer, it.op, Ok(it.region))?,
        Frame::AttachRefused(it) => driver.regions().on_attached(peer, it.op, Err(it.status))?,
        Frame::Grant(grant) => driver.regions().on_grant(peer, grant.region)?,
        Frame::Revoke(revoke) => driver.regions().on_revoke(peer, revoke.region),
        Frame::Drained(drained) => driver.regions().on_drained(peer, drained.region),
        Frame::PageTable(table) => driver.regions().on_page_table(peer, table, payload)?,

        Frame::Packed(packed) => _ = driver.rma().on_packed(peer, packed, payload)?,
        Frame::Unpacked(unpacked) => driver.rma().on_unpacked(peer, unpacked, payload)?,
        Frame::InlinePut(put) => {
            let is_written = driver.rma().on_inline_put(peer, put, payload)?;
            driver.messages().on_notify(peer, put.tag, is_written)?
        }
        Frame::Answer(answer) => driver.rma().on_answer(peer, answer)?,

        Frame::Watch(_) => driver.groups().on_watch(),
        Frame::Suspect(news) => driver.groups().on_suspect(news)?,

        Frame::Eager(eager) => driver.messages().on_eager(peer, eager, payload)?,
        Frame::Brief(brief) => driver.messages().on_brief(peer, brief, payload)?,
        Frame::Announce(announce) => driver.messages().on_announce(peer, announce)?,
        Frame::Finished(finished) => driver.messages().on_finished(peer, finished)?,
        Frame::Retract(retract) => {
            driver.messages().on_retract(peer, retract);
            driver.collectives().on_retract(peer, retract)
        }
        Frame::Sealed(sealed) => driver.messages().on_sealed(peer, sealed)?,
        Frame::Notify(notify) => driver.messages().on_notify(peer, notify.tag, true)?,
        Frame::LastNotify(notify) => driver.messages().on_last_notify(peer, notify.tag)?,
        Frame::Credit(credit) => driver.messages().on_credit(peer, credit)?,
        Frame::Want(want) => driver.messages().on_want(peer, want)?,
        Frame::Unwant(unwant) => driver.messages().on_unwant(peer, unwant),
        Frame::Poke(_) => driver.messages().watch_words(),
        Frame::Leave(leave) => driver.messages().on_leave(peer, leave),

        Frame::Lease(lease) => driver.alloc().on_lease(peer, lease)?,
        Frame::Leased(leased) => driver.alloc().on_leased(peer, leased.region)?,
        Frame::LeaseRefused(refused) => driver.alloc().on_lease_refused(peer, refused)?,
        Frame::Returned(returned) => driver.alloc().on_returned(peer, returned)?,
        Frame::Zero(zero) => driver.alloc().on_zero(peer, zero)?,
        Frame::Zeroed(zeroed) => driver.alloc().on_zeroed(peer, zeroed)?,
        Frame::Release(release) => driver.alloc().on_release(peer, release.lease)?,
        Frame::Room(_) => driver.alloc().on_room(peer),
        Frame::Recall(_) => driver.alloc().on_recall(peer),
        Frame::Deliver(deliver) => driver.alloc().on_deliver(peer, deliver)?,

        Frame::Offer(offer) => driver.pipes().on_offer(peer, offer)?,
        Frame::Signal(signal) => driver.pipes().on_signal(peer, signal)?,
        Frame::Stream(stream) => driver.pipes().on_stream(peer, stream, payload)?,

        Frame::CollectiveHeader(header) => driver.collectives().on_header(peer, header, payload)?,
        Frame::Broken(broken) => driver.collectives().on_broken(peer, broken),
        Frame::Subscribe(subscribe) => driver.collectives().on_subscribe(peer, subscribe.world),

        Frame::Piggyback(end) => driver.windows().on_piggyback(peer, end, payload)?,
        Frame::Seek(wire::Seek { window })
        | Frame::Found(wire::Found { window, .. })
        | Frame::Left(wire::Left { window, .. })
        | Frame::Post(wire::Post { window, .. })
        | Frame::Complete(wire::Complete { window, .. })
        | Frame::Lock(wire::Lock { window, .. })
        | Frame::Unlock(wire::Unlock { window, .. })
        | Frame::Verdict(wire::Verdict { window, .. })
        | Frame::Slot(wire::Slot { window, .. }) => {
            driver.windows().on_frame(peer, window, frame)?
        }

        Frame::ReadClock(read) => driver.base.on_read_clock(peer, read),
        Frame::Clock(clock) => driver.base.on_clock(peer, clock),
        Frame::Moved(moved) => driver.base.on_moved(peer, moved),
        Frame::Closing(_) => on_closing(driver, peer),
        Frame::Goodbye(goodbye) => on_goodbye(&mut driver.base, peer, goodbye),
        Frame::Quiet(_) => driver.connections().on_quiet(peer)?,
        Frame::Sweep(sweep) => driver.shutdown().on_sweep(peer, sweep),
    }
    Ok(())
}
