//! Posts operations on a port, and takes their completions.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::Error;
use rma_core::memory::Memory;
use rma_core::transport::{Direction, Post, Transfer};
use rma_fabric_sys::*;

use super::super::registry::Keys;
use super::super::slots::PER_BLOCK;
use super::super::{Code, Registration, SKEW, check};
use super::{Address, Port};

const ANY_SOURCE: fi_addr_t = u64::MAX;
/// Messages of up to this many bytes are put together on the stack, if the provider can inject them.
const MOST_INJECTED: usize = 256;
/// Over tcp, the first [`SKEW`] bytes of a transfer of this many go last.
const SHORTEST_ROTATED: usize = 16 << 10;

/// What an operation is for.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) peer: Rank,
    /// The id and length of a transfer. A message has none.
    pub(crate) transfer: Option<(usize, usize)>,
    pub(crate) is_read: bool,
    pub(crate) rail: usize,
}

/// How the provider reaches the local bytes of a post.
pub(in crate::ofi) enum Local {
    /// It needs no registration, or they are a message in the slot.
    Plain,
    Registered(Arc<Keys>),
    /// In the slot, with a copy from or to this offset in this memory.
    Copied(Arc<dyn Memory>, usize),
}

pub(super) enum Use {
    /// The provider does not have it.
    None,
    /// With its number in the quota.
    Receive(u64),
    Post {
        work: Work,
        local: Local,
    },
}

pub(crate) enum Completion<'a> {
    Message(&'a [u8]),
    Ended(Work, Result<(), Box<str>>),
    /// A receive or an injected message has failed, and nothing says whose it was.
    Unclaimed(Box<str>),
}

/// Why nothing was posted.
pub(crate) enum Refused {
    /// The provider has no room, or is connecting. No completion need mark the end of that.
    ForNow,
    /// Only this operation fails.
    Locally(Error),
    /// The peer cannot be reached.
    ForGood(String),
}

impl Port {
    pub(super) fn take_slot(&mut self) -> Result<usize, Code> {
        let count = self.uses.len();
        if self.free.is_empty() {
            let (start, len) = self.slots.block(count / PER_BLOCK)?;
            if self.domain.has_mode(FI_MR_LOCAL) {
                let endpoint = self.endpoint.as_ref().expect("it is open");
                // SAFETY: slots outlast the domain (T1), and the endpoint is its own.
                self.blocks.push(unsafe {
                    self.domain.register(
                        endpoint,
                        start,
                        len,
                        FI_SEND | FI_RECV | FI_READ | FI_WRITE,
                        8,
                    )
                }?);
            }
            self.uses.resize_with(count + PER_BLOCK, || Use::None);
            self.free.extend((count..self.uses.len()).rev());
        }
        Ok(self.free.pop().expect("a block has slots"))
    }

    fn descriptor(&self, slot: usize) -> *mut c_void {
        self.blocks.get(slot / PER_BLOCK).map_or(null_mut(), Registration::descriptor)
    }

    #[inline]
    pub(super) fn post_receives(&mut self) -> Result<(), Code> {
        // If no more slots can be made, those in use will do.
        while self.quota.is_short()
            && let Some(slot) = self.unposted.pop().or_else(|| self.take_slot().ok())
        {
            let (at, buffer, context) =
                (self.endpoint(), self.slots.buffer(slot), self.slots.context(slot));
            let (room, descriptor) = (self.slots.room(), self.descriptor(slot));
            // SAFETY: this is `fi_recv`, into a slot that is the provider's from here on (T2).
            let status = unsafe {
                call!((*at).msg, recv(at, buffer.cast(), room, descriptor, ANY_SOURCE, context))
            };
            match check(status).inspect_err(|_| self.unposted.push(slot)) {
                Err(Code(FI_EAGAIN)) => break,
                outcome => outcome?,
            };
            self.uses[slot] = Use::Receive(self.quota.on_posted());
        }
        Ok(())
    }

    fn accepted(&self, status: isize) -> Result<(), Refused> {
        check(status).map(drop).map_err(|code| match code {
            Code(FI_EAGAIN) => Refused::ForNow,
            // rxm pins its buffers as it first needs them.
            code @ Code(FI_ENOMEM) => {
                Refused::ForGood(format!("{}; raise `ulimit -l`", self.describe(code)))
            }
            code => Refused::ForGood(self.describe(code)),
        })
    }

    /// Gives a slot to `post`, and keeps it for `purpose` if the provider accepts.
    #[inline]
    fn post(
        &mut self,
        purpose: Use,
        post: impl FnOnce(&Self, usize) -> isize,
    ) -> Result<Post, Refused> {
        // If no more slots can be registered, those in use will do.
        let Ok(slot) = self.take_slot() else { return Ok(Post::Busy) };
        self.accepted(post(self, slot)).inspect_err(|_| self.free.push(slot))?;
        self.uses[slot] = purpose;
        self.shares.on_posted();
        Ok(Post::InFlight)
    }

    /// Sends a copy of `parts` as one message.
    #[inline]
    pub(crate) fn send(
        &mut self,
        to: Address,
        peer: Rank,
        parts: [&[u8]; 3],
    ) -> Result<Post, Refused> {
        let (at, len) = (self.endpoint(), parts.iter().map(|part| part.len()).sum::<usize>());
        if len <= self.domain.terms.inject_size.min(MOST_INJECTED) {
            let mut message = [0; MOST_INJECTED];
            join(parts, &mut message);
            // SAFETY: this is `fi_inject`, which copies the bytes before it returns.
            let status =
                unsafe { call!((*at).msg, inject(at, message.as_ptr().cast(), len, to.0)) };
            return self.accepted(status).map(|()| Post::Done);
        }
        let purpose = Use::Post {
            work: Work { peer, transfer: None, is_read: false, rail: self.rail },
            local: Local::Plain,
        };
        self.post(purpose, |port, slot| {
            let buffer = port.slots.buffer(slot);
            // SAFETY: the slot is ours until the post (T2), and has that much room.
            join(parts, unsafe { std::slice::from_raw_parts_mut(buffer, port.slots.room()) });
            let message = fi_msg {
                msg_iov: &iovec { iov_base: buffer.cast(), iov_len: len },
                desc: &mut port.descriptor(slot),
                iov_count: 1,
                addr: to.0,
                context: port.slots.context(slot),
                data: 0,
            };
            // SAFETY: this is `fi_sendmsg`, from a slot that is the provider's from here on (T2).
            unsafe {
                call!((*at).msg, sendmsg(at, &message, (FI_COMPLETION | FI_INJECT_COMPLETE).into()))
            }
        })
    }

    /// Starts a read or a write, which is not empty.
    ///
    /// # Safety
    ///
    /// As for `Rdma::transfer`, and `reach` is of the transfer's local bytes.
    pub(in crate::ofi) unsafe fn transfer(
        &mut self,
        to: Address,
        peer: Rank,
        transfer: Transfer<'_>,
        reach: Local,
    ) -> Result<Post, Refused> {
        let Transfer { id, direction, local, remote } = transfer;
        let (at, start, is_read) =
            (self.endpoint(), self.domain.hold(local), direction == Direction::Read);
        let descriptor = match &reach {
            Local::Registered(keys) => keys.descriptor(self.rail),
            _ => null_mut(),
        };
        let is_copied = matches!(reach, Local::Copied(..));
        assert!(!is_copied || local.len <= self.slots.room());
        let key = if self.rail == 0 { remote.key } else { remote.rail_keys[self.rail].into() };
        let rotates = self.domain.terms.may_rotate && local.len >= SHORTEST_ROTATED;
        let (cut, count) = if rotates { (SKEW, 2) } else { (0, 1) };
        let parts = [(cut, local.len - cut), (0, cut)];
        let far = parts.map(|(at, len)| fi_rma_iov {
            addr: remote.address.wrapping_add(at as u64),
            len,
            key,
        });
        let work = Work { peer, transfer: Some((id, local.len)), is_read, rail: self.rail };
        self.post(Use::Post { work, local: reach }, |port, slot| {
            if is_copied && !is_read {
                // SAFETY: nothing writes the lent bytes, and the slot has room and is ours until the post (T2).
                unsafe { start.copy_to_nonoverlapping(port.slots.buffer(slot), local.len) };
            }
            let (start, descriptor) = if is_copied {
                (port.slots.buffer(slot), port.descriptor(slot))
            } else {
                (start, descriptor)
            };
            let near = parts
                .map(|(at, iov_len)| iovec { iov_base: start.wrapping_add(at).cast(), iov_len });
            let mut descriptors = [descriptor; 2];
            let message = fi_msg_rma {
                msg_iov: near.as_ptr(),
                desc: descriptors.as_mut_ptr(),
                iov_count: count,
                addr: to.0,
                rma_iov: far.as_ptr(),
                rma_iov_count: count,
                context: port.slots.context(slot),
                data: 0,
            };
            // SAFETY: these are `fi_readmsg` and `fi_writemsg`, on bytes that the caller has lent
            // and that stay mapped (F4). A plain write would complete before it is visible.
            unsafe {
                match is_read {
                    true => call!((*at).rma, readmsg(at, &message, FI_COMPLETION.into())),
                    false => call!(
                        (*at).rma,
                        writemsg(at, &message, (FI_COMPLETION | FI_DELIVERY_COMPLETE).into())
                    ),
                }
            }
        })
    }

    /// The unfinished posts.
    pub(in crate::ofi) fn posts(&self) -> impl Iterator<Item = Work> {
        self.uses.iter().filter_map(|purpose| match *purpose {
            Use::Post { work, .. } => Some(work),
            _ => None,
        })
    }

    /// Drives the provider, and takes the next completion. An error is the end of the port.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Completion<'_>>, String> {
        // Put off until now, so that the answer to a message does not wait for it.
        let entry = self.post_receives().and_then(|()| self.queue.next(self.library));
        let Some(entry) = entry.map_err(|code| self.describe(code))? else {
            self.quota.on_empty();
            return Ok(None);
        };
        let slot = self.slots.find(entry.context).filter(|&slot| slot < self.uses.len());
        let purpose = slot.map(|slot| (slot, std::mem::replace(&mut self.uses[slot], Use::None)));
        Ok(Some(match (purpose, entry.outcome) {
            (Some((slot, Use::Post { work, local })), outcome) => {
                if let (Local::Copied(memory, offset), Some((_, len))) = (local, work.transfer)
                    && work.is_read
                    && outcome.is_ok()
                {
                    // SAFETY: the bytes are lent to the read until we report its end, and `memory` keeps them mapped.
                    // The slot has as many, and is ours again (T2).
                    unsafe {
                        self.slots
                            .buffer(slot)
                            .copy_to_nonoverlapping(memory.base().as_ptr().add(offset), len)
                    };
                }
                self.free.push(slot);
                self.shares.on_ended();
                Completion::Ended(work, outcome.map(drop))
            }
            (Some((slot, Use::Receive(number))), outcome) => {
                self.unposted.push(slot);
                self.quota.on_returned(number);
                outcome.map_or_else(Completion::Unclaimed, |len| {
                    self.quota.on_message(len);
                    // SAFETY: the slot is ours until it is posted again (T2), which takes `&mut self`.
                    Completion::Message(unsafe {
                        std::slice::from_raw_parts(
                            self.slots.buffer(slot),
                            len.min(self.slots.room()),
                        )
                    })
                })
            }
            (_, outcome) => {
                Completion::Unclaimed(outcome.err().unwrap_or("an unknown completion".into()))
            }
        }))
    }
}

#[inline]
fn join(parts: [&[u8]; 3], mut room: &mut [u8]) {
    for part in parts {
        room.split_off_mut(..part.len()).expect("a message fits its buffer").copy_from_slice(part);
    }
}
