//! What an operation of a window [waits for](crate::engine::inspect).

use rma_core::ops::OpId;
use rma_core::window::Scope;

use super::{Protocol, Task, WindowWork};
use crate::OperationKind as Kind;
use crate::diagnosis::Pending;
use crate::engine::State;
use crate::engine::inspect::{EARLIER_OPERATIONS, Finding};

impl State {
    pub(in crate::engine) fn inspect_window(
        &self,
        id: OpId,
        work: &WindowWork,
        pending: &mut Pending,
    ) -> Option<Finding> {
        let pscw = match self.windows.table.get(work.window).map(|window| &window.protocol) {
            Some(Protocol::Pscw(pscw)) => Some(pscw),
            _ => None,
        };
        if let Some(drain) = &work.drain {
            let is_busy =
                |peer: &_| self.links.get(*peer).is_some_and(|link| !link.flushes.is_idle());
            pending.peer = drain.peers().find(is_busy).or(drain.peers().next());
            let is_free = matches!(work.task, Task::Free(_));
            return Some((if is_free { Kind::Window } else { Kind::Epoch }, EARLIER_OPERATIONS));
        }
        Some(match work.task {
            Task::Create(_, world) => {
                (Kind::Window, self.inspect_collective(world, Some(id), pending))
            }
            Task::Fence(_) => {
                (Kind::Epoch, self.inspect_collective(work.window, Some(id), pending))
            }
            Task::Free(_) if self.windows.table.get(work.window)?.guards > 0 => {
                (Kind::Window, "this rank's locks and epochs to end")
            }
            Task::Free(_) => {
                self.inspect_collective(work.window, None, pending);
                (Kind::Window, "the peer to free the window")
            }
            Task::Part => return None,
            Task::Wait => {
                pending.peer = pscw?.origin_inside();
                (Kind::Epoch, "the peer to complete its access")
            }
            Task::Start => {
                pending.peer = pscw?.target_awaited();
                (Kind::Epoch, "the peer to post")
            }
            Task::Target { peer, .. } => {
                pending.peer = Some(peer);
                (Kind::Attach, "the peer's answer")
            }
            Task::Lock(request) => match request.scope {
                Scope::Shared(owner) | Scope::Exclusive(owner) => {
                    pending.peer = Some(owner);
                    (Kind::Lock, "the lock on the peer's part")
                }
                Scope::All => (Kind::Lock, "all exclusive locks to be released"),
            },
            Task::End(..) | Task::Unlocking(_) | Task::Withdrawing(_) => {
                (Kind::Epoch, "the answer to its unlock")
            }
        })
    }
}
