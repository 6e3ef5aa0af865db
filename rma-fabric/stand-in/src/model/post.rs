//! Checks what is posted, and moves no data.

use rma_fabric_sys::*;

use super::{Id, Network, Outcome, Remote};
use crate::c::Memory;

#[derive(Clone, Copy)]
pub struct Buffer {
    pub memory: Memory,
    pub descriptor: Option<Id>,
}

#[derive(Clone, Copy)]
pub enum Verb {
    Send,
    Read(Remote),
    Write(Remote),
}

impl Verb {
    /// Names both the local access that it needs and its completion.
    pub(super) fn flag(self) -> u32 {
        match self {
            Self::Send => FI_SEND,
            Self::Read(_) => FI_READ,
            Self::Write(_) => FI_WRITE,
        }
    }
}

pub struct Request {
    pub verb: Verb,
    pub buffer: Buffer,
    pub peer: fi_addr_t,
    /// An inject has none, and no completion.
    pub context: Option<Memory>,
    pub flags: u64,
}

/// The provider's scratch space, which is empty without `FI_CONTEXT2`.
pub(super) struct Context(Memory);

impl Context {
    /// Differs between contexts, so that two that overlap spoil each other.
    fn scribble(&self) -> Vec<u8> {
        let word = (!self.0.start()).to_le_bytes();
        (0..self.0.len()).map(|i| word[i % word.len()] ^ i as u8).collect()
    }

    pub fn check(&self) {
        let is_intact = self.0.load() == self.scribble();
        require!(is_intact, "a context changed before its completion, under FI_CONTEXT2");
    }
}

pub(super) enum Data {
    InPlace(Buffer),
    Copied(Vec<u8>),
}

pub(super) struct Flight {
    pub from: Id,
    pub to: Id,
    peer: fi_addr_t,
    pub verb: Verb,
    pub data: Data,
    /// Taken when the completion is queued.
    pub context: Option<usize>,
    pub completes_early: bool,
    /// How many reads of a CQ pass before it may land.
    pub delay: u32,
    /// The receive that it has taken and has yet to fill, with its context.
    pub receive: Option<(Buffer, usize)>,
}

impl Flight {
    pub fn descriptor(&self) -> Option<Id> {
        match self.data {
            Data::InPlace(buffer) => buffer.descriptor,
            Data::Copied(_) => None,
        }
    }

    pub fn awaits_completion_at(&self, peer: fi_addr_t) -> bool {
        self.peer == peer && self.context.is_some()
    }
}

impl Network {
    fn check_context(&mut self, id: Id, context: Memory) {
        require!(context.start() != 0, "a null context");
        let is_held = self.endpoints.get(id).contexts.contains_key(&context.start());
        require!(!is_held, "a context reused while its operation is in flight");
    }

    fn hold_context(&mut self, id: Id, memory: Memory) -> usize {
        let context = Context(memory);
        memory.store(&context.scribble());
        self.endpoints.get(id).contexts.insert(memory.start(), context);
        memory.start()
    }

    pub fn receive(&mut self, id: Id, buffer: Buffer, context: Memory) -> Outcome {
        let posted = self.enabled(id, "fi_recv").receives.len();
        self.check_local(id, &buffer, FI_RECV);
        self.check_context(id, context);
        if posted == self.personality(id).queue_size {
            return Err(FI_EAGAIN);
        }
        let context = self.hold_context(id, context);
        self.endpoints.get(id).receives.push_back((buffer, context));
        self.wake_flights_to(id);
        Ok(())
    }

    pub fn transmit(&mut self, from: Id, request: Request) -> Outcome {
        let Request { verb, buffer, peer, context, flags } = request;
        let has = |flag: u32| flags & u64::from(flag) != 0;
        let personality = self.personality(from);
        let vector = self.enabled(from, "a post").vector.ok_or(FI_ENOAV)?;
        let to = self.resolve(vector, peer);
        let (len, max, max_inject) =
            (buffer.memory.len(), personality.max_msg_size, personality.inject_size);
        require!(len <= max, "{len} bytes exceed max_msg_size, {max}");
        let is_inject = has(FI_INJECT) && !matches!(verb, Verb::Read(_));
        require!(!is_inject || len <= max_inject, "{len} bytes exceed inject_size, {max_inject}");
        if let Some(context) = context {
            self.check_local(from, &buffer, verb.flag());
            self.check_context(from, context);
        }

        let endpoint = self.endpoints.get(from);
        let link = endpoint.links.entry(to).or_default();
        if link.refusals < personality.refusals {
            link.refusals += 1;
            return Err(FI_EAGAIN);
        }
        if endpoint.transmits == personality.queue_size {
            return Err(FI_EAGAIN);
        }
        endpoint.transmits += 1;
        let counts = self.counts(from);
        counts.transferred_bytes += if matches!(verb, Verb::Send) { 0 } else { len };
        counts.emulated_reads +=
            usize::from(personality.emulates_reads && matches!(verb, Verb::Read(_)));

        let completes_early = match verb {
            // A send may as well stay incomplete until the peer has a receive for it.
            Verb::Send => !has(FI_DELIVERY_COMPLETE | FI_TRANSMIT_COMPLETE) && self.dice.one_in(2),
            Verb::Write(_) => !has(FI_DELIVERY_COMPLETE) || self.object(from).nic.is_iwarp(),
            Verb::Read(_) => false,
        };
        let data =
            if is_inject { Data::Copied(buffer.memory.load()) } else { Data::InPlace(buffer) };
        let context = context.map(|context| self.hold_context(from, context));
        let delay = 1 + u32::from(personality.reorders && self.dice.one_in(4));
        self.flights.push(Flight {
            from,
            to,
            peer,
            verb,
            data,
            context,
            completes_early,
            delay,
            receive: None,
        });
        self.wake(from);
        self.wake(to);
        Ok(())
    }
}
