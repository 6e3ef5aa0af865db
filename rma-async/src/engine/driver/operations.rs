//! Hands each step in an operation's life to the service that has its request.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Error, Result, is_quarantine};
use rma_core::ops::OpId;

use super::Driver;
use super::connections::Accepted;
use crate::engine::alloc::Placement;
use crate::engine::base::Handler;
use crate::engine::base::{Moment, Op, Part, Pending, Reports, Service, Spin, Status};
use crate::engine::collective::{Met, NewWorld};
use crate::engine::message::{Arrival, Seen};
use crate::engine::pipe::Opened;
use crate::engine::region::Attachment;
use crate::engine::rma::{Fetched, Finished};
use crate::engine::window::{Granted, Home};
use crate::memory::{Lent, Raw};

/// Evaluates `$call` with `$it` bound to the [`Handler`] of `$service`.
macro_rules! with_handler {
    ($driver:expr, $service:expr, |$it:ident| $call:expr) => {
        with_handler! { @arms $driver, $service, $it, $call,
            Region: regions, Rma: rma, Message: messages, Alloc: alloc, Pipe: pipes,
            Collective: collectives, Window: windows, Connection: connections, Shutdown: shutdown
        }
    };
    (@arms $driver:expr, $service:expr, $it:ident, $call:expr, $($name:ident: $borrow:ident),*) => {
        match $service {
            Service::Base | Service::Composite => {
                let $it = &mut &mut $driver.base;
                $call
            }
            $(Service::$name => {
                let $it = &mut $driver.$borrow();
                $call
            })*
        }
    };
}

/// What a future gets of its operation. `R` is the type of the result, which the operation's service defines.
pub(crate) struct Outcome<R = ()> {
    pub(crate) result: Result<R>,
    pub(crate) buffer: Option<Raw>,
    /// Takes the place of `buffer` if a lost peer may still reach the memory.
    pub(crate) retired: Option<Box<Lent>>,
}

/// A type of result.
pub(crate) trait Output: Sized {
    /// Takes the result from the request of an operation that has succeeded.
    fn take(driver: &mut Driver, id: OpId) -> Option<Self>;

    /// Spins for the frames that end the operation, if it has an [express path](Base::await_frame).
    #[inline(always)]
    fn express(
        _driver: &mut Driver,
        _id: OpId,
        _spin: &mut Spin<'_>,
    ) -> Option<(Self, Option<Raw>)> {
        None
    }
}

macro_rules! outputs {
    ($($type:ty: $service:ident.$take:ident,)*) => {$(
        impl Output for $type {
            #[inline]
            fn take(driver: &mut Driver, id: OpId) -> Option<Self> {
                driver.$service().$take(id)
            }
        }
    )*};
}

outputs! {
    Arc<Attachment>: regions.take_attachment,
    Fetched: rma.take_fetched,
    Finished: rma.take_finished,
    Placement: alloc.take_placement,
    Opened: pipes.take_opened,
    NewWorld: collectives.take_world,
    Granted: windows.take_granted,
    Accepted: connections.take_accepted,
}

impl Output for () {
    #[inline]
    fn take(_: &mut Driver, _: OpId) -> Option<()> {
        Some(())
    }
}

impl Output for Met {
    #[inline]
    fn take(_: &mut Driver, _: OpId) -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn express(driver: &mut Driver, id: OpId, spin: &mut Spin<'_>) -> Option<(Self, Option<Raw>)> {
        driver.collectives().express_run(id, spin).map(|buffer| (Self, buffer))
    }
}

impl Output for Arrival {
    #[inline]
    fn take(driver: &mut Driver, id: OpId) -> Option<Self> {
        driver.messages().take_arrival(id)
    }

    #[inline(always)]
    fn express(driver: &mut Driver, id: OpId, spin: &mut Spin<'_>) -> Option<(Self, Option<Raw>)> {
        driver.messages().express(id, spin)
    }
}

impl Output for Seen {
    #[inline]
    fn take(driver: &mut Driver, id: OpId) -> Option<Self> {
        driver.messages().take_seen(id)
    }

    /// A mapped peer's update raises no event, so this reads the word between polls.
    #[inline(always)]
    fn express(driver: &mut Driver, id: OpId, spin: &mut Spin<'_>) -> Option<(Self, Option<Raw>)> {
        driver.base.is_express(id).then_some(())?;
        while !spin.is_contended() {
            if let Some(seen) = driver.messages().try_take_word(id) {
                return Some((seen, None));
            }
            spin.polls = spin.polls.checked_sub(1)?;
            if driver.poll() {
                break;
            }
            std::hint::spin_loop();
        }
        None
    }
}

impl Output for Home {
    #[inline]
    fn take(driver: &mut Driver, id: OpId) -> Option<Self> {
        driver.windows().take_home(id)
    }

    #[inline(always)]
    fn express(driver: &mut Driver, id: OpId, spin: &mut Spin<'_>) -> Option<(Self, Option<Raw>)> {
        driver.windows().express(id, spin).map(|home| (home, None))
    }
}

/// Hands a finished operation to its future.
#[inline]
pub(crate) fn claim<R: Output>(driver: &mut Driver, id: OpId) -> Outcome<R> {
    let value = driver.base.ops.has_succeeded(id).then(|| R::take(driver, id)).flatten();
    let Outcome { result, buffer, retired } = release(driver, id);
    Outcome {
        result: result.map(|()| value.expect("an operation that succeeds has its result")),
        buffer,
        retired,
    }
}

fn release(driver: &mut Driver, id: OpId) -> Outcome {
    let (op, mut result) = driver.base.ops.claim(id);
    op.span = None;
    let (buffer, retired, key) = (op.buffer.take(), op.retired.take(), op.key());
    let Op { service, peer, reports, owner, flushes, .. } = *op;
    if result.is_err() {
        driver.base.deferred.on_returned(id, owner);
    }
    if reports != Reports::Nothing {
        result = driver.base.take_deferred(reports, peer, flushes).and(result);
    }
    with_handler!(driver, service, |it| it.release(key));
    Outcome { result, buffer, retired }
}

/// The future of `id` is being dropped. An operation that only waits ends here, and any other goes on.
pub(crate) fn abandon(driver: &mut Driver, id: OpId) {
    if driver.base.abandon(id) {
        with_handler!(driver, driver.base.ops[id].service, |it| it.cancel(id));
    }
    // A dropped receive must give its message back before another is dropped.
    driver.drain();
}

/// The program has cancelled `id`, and still has its future.
pub(crate) fn abort(driver: &mut Driver, id: OpId) {
    driver.messages().rematch();
    // A transfer that has failed at the call has no service.
    if matches!(driver.base.ops[id].service, Service::Rma | Service::Message | Service::Base) {
        driver.base.ignore_error(id);
    }
    if driver.base.ops.is_unfinished(id) {
        with_handler!(driver, driver.base.ops[id].service, |it| it.abort(id));
    }
}

/// The program gives up `id`, and wants its own memory out of use. Returns the operation that ends once it is, unless
/// it is so now. If that is not `id`, the caller abandons `id`.
pub(crate) fn recall(driver: &mut Driver, id: OpId) -> Option<OpId> {
    abort(driver, id);
    driver.drain();
    let service = driver.base.ops[id].service;
    if !matches!(service, Service::Rma | Service::Message | Service::Collective) {
        return None;
    }
    driver.base.ignore_error(id);
    if driver.base.ops.is_unfinished(id) {
        return with_handler!(driver, service, |it| it.recall(id));
    }
    driver.base.ops.error(id).is_some_and(is_quarantine).then_some(id)
}

/// An operation with no future has ended.
pub(super) fn on_orphaned(driver: &mut Driver, mut part: Part) {
    with_handler!(driver, part.op.service, |it| it.discard(&mut part.op, &part.result));
    match part.op.parent {
        Some(parent) if parent.lane() != driver.base.lane => {
            driver.base.report_part(parent, &part.op)
        }
        Some(parent) => with_handler!(driver, driver.base.ops[parent].service, |it| it
            .on_part(parent, &mut part)),
        None => {}
    }
    driver.base.free(part.op.buffer);
}

/// Fails the operations that a lost link has tracked.
pub(super) fn fail_tracked(driver: &mut Driver, peer: Rank, error: &Error) {
    for id in driver.base.ops_on(peer) {
        if driver.base.ops.is_unfinished(id) {
            with_handler!(driver, driver.base.ops[id].service, |it| it.fail(id, error.clone()));
        }
    }
}

/// Adds the unfinished operations to `list`, but for those that the library does for its own ends.
pub(crate) fn list_pending(driver: &mut Driver, now: Moment, list: &mut Vec<Pending>) {
    let whole = driver.base.ops.iter_unfinished().filter(|(_, op)| op.parent.is_none());
    for id in whole.map(|(id, _)| id).collect::<Vec<_>>() {
        let Op { service, kind, peer, ref buffer, started, .. } = driver.base.ops[id];
        let (size, age) = (buffer.as_ref().map_or(0, Raw::len), now.since(started));
        let mut pending = Pending { kind, peer, tag: None, size, age, waits_for: "" };
        let Some(wait) = with_handler!(driver, service, |it| it.inspect(id, &mut pending)) else {
            continue;
        };
        let link = pending.peer.and_then(|peer| driver.base.links.get(peer));
        let is_connecting = link.is_some_and(|link| matches!(link.status, Status::Connecting));
        list.push(Pending {
            waits_for: if is_connecting { "the connection to the peer" } else { wait },
            ..pending
        });
    }
}
