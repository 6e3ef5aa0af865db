//! Says what an operation of a window waits for.

use rma_core::Rank;
use rma_core::ops::OpId;
use rma_core::window::Scope;

use super::{Protocol, Task, WindowRequest, Windows};
use crate::engine::base::{ANSWER, EARLIER_OPERATIONS};
use crate::engine::base::{OperationKind, Pending};

impl Windows<'_> {
    pub(super) fn inspect_request(&self, id: OpId, pending: &mut Pending) -> Option<&'static str> {
        let WindowRequest { window, task, drain, .. } = &self.own.requests[self.base.key(id)];
        let this = self.own.table.get(*window);
        let pscw = this.and_then(|this| {
            if let Protocol::Pscw(pscw) = &this.protocol { Some(pscw) } else { None }
        });
        if let Some(drain) = drain {
            let is_busy = |peer: &Rank| {
                self.base.links.get(*peer).is_some_and(|link| !link.flushes.is_idle())
            };
            pending.peer = drain.peers().find(is_busy).or(drain.peers().next());
            return Some(EARLIER_OPERATIONS);
        }
        let wait;
        (pending.peer, wait) = match *task {
            Task::Create(_, world) => {
                return Some(self.collectives.inspect(world, Some(id), pending));
            }
            Task::Fence(_) => return Some(self.collectives.inspect(*window, Some(id), pending)),
            Task::Free(_) if this?.guards > 0 => (None, "this rank's locks and epochs to end"),
            Task::Free(_) => {
                self.collectives.inspect(*window, None, pending);
                (pending.peer, "the peer to free the window")
            }
            Task::Wait => (pscw?.origin_inside(), "the peer to complete its access"),
            Task::Start => (pscw?.target_awaited(), "the peer to post"),
            Task::Target { peer, .. } => (Some(peer), ANSWER),
            Task::Lock(request) => match request.scope {
                Scope::Shared(owner) | Scope::Exclusive(owner) => {
                    (Some(owner), "the lock on the peer's part")
                }
                Scope::All => (None, "all exclusive locks to be released"),
            },
            Task::End(..) | Task::Unlocking(_) => {
                pending.kind = OperationKind::Epoch;
                (None, "the answer to its unlock")
            }
            Task::Part | Task::Granted(_) => return None,
        };
        Some(wait)
    }
}
