//! Works out what each unfinished operation waits for. Nothing here changes the state.

use std::collections::BTreeMap;

use rma_core::Rank;
use rma_core::matching::{SERVING, Tag, world};
use rma_core::ops::OpId;

use super::State;
use super::close::Closing;
use super::joints::{Joint, JointKind};
use super::link::{Link, Status};
use super::op::{Op, Sequel, Step, Work};
use super::pipes::Side;
use crate::OperationKind as Kind;
use crate::diagnosis::{Moment, Pending};

/// What an operation is, and what it waits for.
pub(super) type Finding = (Kind, &'static str);

pub(super) const EARLIER_OPERATIONS: &str = "earlier operations to end";
const ANSWER: &str = "the peer's answer";
const CREDIT: &str = "credit: the peer has yet to receive earlier messages";
const TRANSPORT: &str = "room in the transport";

/// What is found by looking through a whole table, once for all operations.
struct Context {
    /// The peer and the size of the region that each is taking back.
    revokes: BTreeMap<OpId, (Option<Rank>, usize)>,
    /// A rank on which one-sided operations are unfinished.
    busy_peer: Option<Rank>,
}

impl State {
    /// A number that changes whenever a frame comes, or a piece of a transfer ends.
    pub(crate) fn motion(&self) -> u64 {
        self.links.iter().fold(self.pieces_done, |sum, (_, link)| sum + u64::from(link.order.due()))
    }

    pub(crate) fn list_pending(&self, now: Moment, list: &mut Vec<Pending>) {
        let busy_peer = self.find_link(|link| !link.flushes.is_idle());
        let context = Context { revokes: self.regions.endings().collect(), busy_peer };
        for (id, op) in self.ops.iter_unfinished().filter(|(_, op)| op.parent.is_none()) {
            let mut pending = Pending {
                kind: Kind::Flush,
                peer: op.peer,
                tag: None,
                size: op.buffer.as_ref().map_or(0, |buffer| buffer.len()),
                age: now.since(op.started),
                waits_for: "",
            };
            let Some(finding) = self.inspect(id, op, &context, &mut pending) else { continue };
            (pending.kind, pending.waits_for) = finding;
            let link = pending.peer.and_then(|peer| self.links.get(peer));
            if link.is_some_and(|link| matches!(link.status, Status::Connecting)) {
                pending.waits_for = "the connection to the peer";
            }
            list.push(pending);
        }
    }

    fn find_link(&self, test: impl Fn(&Link) -> bool) -> Option<Rank> {
        self.links.iter().find(|(_, link)| !link.is_lost() && test(link)).map(|(peer, _)| peer)
    }

    /// Corrects the peer, tag and size of `pending`. `None` for what the library does for its own ends.
    fn inspect(
        &self,
        id: OpId,
        op: &Op,
        context: &Context,
        pending: &mut Pending,
    ) -> Option<Finding> {
        let link = op.peer.and_then(|peer| self.links.get(peer));
        let queued = match link {
            Some(link) if !link.outbox.message_credit.has(1) => CREDIT,
            _ => TRANSPORT,
        };
        Some(match &op.work {
            &Work::OneSided { step, notify, .. } => {
                pending.tag = notify.map(|tag| tag.value);
                match step {
                    Step::Moving(key) => self.inspect_move(key, pending),
                    Step::Answer(size) => {
                        pending.size = size;
                        (Kind::Atomic, ANSWER)
                    }
                    Step::Carried => (Kind::Put, ANSWER),
                    Step::Notice => (Kind::Notify, TRANSPORT),
                }
            }
            &Work::Send { tag, region, .. } => {
                region.inspect(|&index| pending.size = self.regions.len_of(index));
                let is_out = region.is_some_and(|index| self.regions.is_announced(index));
                let wait = if is_out { "the peer to receive it" } else { queued };
                if let Some(&(_, size)) = context.revokes.get(&id) {
                    pending.size = size;
                }
                tagged(tag, (Kind::Send, wait), pending)
            }
            Work::Receive(receive) if receive.discards() => return None,
            Work::Receive(receive) => {
                let wait = self.inspect_receive(receive, pending);
                tagged(receive.pattern.tag, (Kind::Receive, wait), pending)
            }
            Work::Notified(notified) => {
                tagged(notified.pattern.tag, (Kind::Notified, "a notification"), pending)
            }
            Work::Attach { .. } => (Kind::Attach, ANSWER),
            &Work::Alloc { len, .. } => {
                pending.size = len;
                let is_parked = link?.lessee.is_parked(id);
                (Kind::Alloc, if is_parked { "room in the peer's heap or quota" } else { ANSWER })
            }
            &Work::Deliver { tag, len, block, .. } => {
                pending.size = len;
                let wait = if block.is_some() { queued } else { "operations on the box to end" };
                tagged(tag, (Kind::Deliver, wait), pending)
            }
            Work::Revoke { .. } => {
                (pending.peer, pending.size) = *context.revokes.get(&id)?;
                (Kind::Revoke, "the peer to stop using the region")
            }
            Work::Joint(Joint { kind: JointKind::Batch(round), .. }) => {
                (pending.peer, pending.size) = (Some(round.peer), round.bytes);
                (Kind::Batch, if round.is_sealed { ANSWER } else { "the program to finish it" })
            }
            Work::Joint(Joint { kind: JointKind::Flush(scope), .. }) => {
                pending.peer = scope.peer().or(context.busy_peer);
                (Kind::Flush, EARLIER_OPERATIONS)
            }
            Work::Flush => {
                pending.peer = op.peer.or(context.busy_peer);
                (Kind::Flush, EARLIER_OPERATIONS)
            }
            &Work::Joint(Joint { kind: JointKind::Ready(peer), .. }) => {
                pending.peer = Some(peer);
                (Kind::Ready, EARLIER_OPERATIONS)
            }
            Work::Ready => (Kind::Ready, EARLIER_OPERATIONS),
            &Work::Collective { context, .. } if context == self.contexts.last => return None,
            &Work::Collective { context, sequel } => {
                let is_close = matches!(sequel, Sequel::Flush);
                let kind = if is_close { Kind::Close } else { Kind::Collective };
                (kind, self.inspect_collective(context, Some(id), pending))
            }
            Work::Window(work) => self.inspect_window(id, work, pending)?,
            Work::Leave { .. } | Work::Won(_) | Work::Failed => return None,
            Work::Connect => (Kind::Connect, ANSWER),
            Work::Accept(_) => (Kind::Accept, "a client"),
            Work::OpenPipe { .. } => (Kind::Pipe, "the peer to open the reading end"),
            Work::Pipe(end) if end.side == Side::Reader => (Kind::Pipe, "the peer to write"),
            Work::Pipe(_) => (Kind::Pipe, "the peer to read, and drop what it has read"),
            Work::Closed => (Kind::Closed, "the peer to close"),
            Work::Close if op.peer.is_some() => (Kind::Close, "the peer to take what is under way"),
            Work::Close => (Kind::Close, self.inspect_close(context, pending)),
        })
    }

    fn inspect_close(&self, context: &Context, pending: &mut Pending) -> &'static str {
        let wait;
        (pending.peer, wait) = match self.closing {
            Some(Closing::Meeting) => {
                self.inspect_collective(self.contexts.last, None, pending);
                return "the peer to close";
            }
            Some(Closing::Draining) => (
                self.find_link(|link| {
                    link.queued > 0 || !link.has_said_all() || link.connection.is_some()
                }),
                "messages, notifications, collectives and connections to end",
            ),
            Some(Closing::Lingering(_)) => {
                (self.find_link(|link| !link.is_closing), "the other ranks to close")
            }
            Some(Closing::Parting(_)) => (None, TRANSPORT),
            Some(Closing::Flushing) | None => (context.busy_peer, EARLIER_OPERATIONS),
        };
        wait
    }
}

/// Shows the program's tags, and puts the library's own messages down to what they are for.
fn tagged(tag: Tag, (kind, wait): Finding, pending: &mut Pending) -> Finding {
    match tag.world {
        world::CALLS if kind == Kind::Receive && tag.value >= SERVING => {
            (Kind::Serve, "the client's next call")
        }
        world::CALLS => (Kind::Call, wait),
        world::PIPES => (Kind::Pipe, wait),
        _ => {
            pending.tag = Some(tag.value);
            (kind, wait)
        }
    }
}
