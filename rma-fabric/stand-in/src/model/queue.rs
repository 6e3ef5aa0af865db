//! Completion queues, and sleeping on them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};

use rma_fabric_sys::*;

use super::{Id, Network, Outcome};
use crate::personality::Wait;

const DEFAULT_SIZE: usize = 1024;
const WAKE_UPS_PER_LOSS: u64 = 32;

#[derive(Clone, Copy)]
pub struct Completion {
    pub(super) endpoint: Id,
    pub context: usize,
    pub flags: u32,
    pub len: usize,
    /// The bytes of a message that did not fit.
    pub excess: usize,
    pub error: u32,
}

pub(super) struct Queue {
    entries: VecDeque<Completion>,
    /// Leaves out the entries with no context, for which a caller cannot keep room.
    used: usize,
    size: usize,
    bell: Option<File>,
    is_armed: bool,
    /// Something has happened since the last read.
    has_news: bool,
}

impl Network {
    /// Gives the real size.
    pub fn open_queue(&mut self, domain: Id, id: Id, attr: &fi_cq_attr) -> Outcome<usize> {
        let personality = self.personality(domain);
        let bell = match attr.wait_obj {
            _ if attr.format != FI_CQ_FORMAT_MSG => return Err(FI_ENOSYS),
            FI_WAIT_NONE => None,
            FI_WAIT_FD if personality.wait != Wait::Unsupported => Some(crate::c::eventfd()?),
            _ => return Err(FI_ENOSYS),
        };
        self.counts(domain).wait_fds += usize::from(bell.is_some());
        let asked = if attr.size == 0 { DEFAULT_SIZE } else { attr.size };
        let (entries, size) = (VecDeque::new(), asked.min(personality.max_cq_size));
        let queue = Queue { entries, used: 0, size, bell, is_armed: false, has_news: false };
        self.adopt(domain, id);
        self.queues.0.insert(id, queue);
        Ok(size)
    }

    pub fn wait_fd(&mut self, id: Id) -> Outcome<RawFd> {
        self.queues.get(id).bell.as_ref().map(File::as_raw_fd).ok_or(FI_ENODATA)
    }

    pub fn try_wait(&mut self, id: Id) -> Outcome {
        let has_work = self.turns(id).next().is_some();
        let queue = self.queues.get(id);
        let Some(bell) = &mut queue.bell else { violation!("fi_trywait on a CQ with no wait fd") };
        // It fails when it has not been rung, which leaves it as quiet.
        let _ = bell.read(&mut [0; 8]);
        let has_news = std::mem::take(&mut queue.has_news);
        queue.is_armed = !has_work && !has_news && queue.entries.is_empty();
        if queue.is_armed { Ok(()) } else { Err(FI_EAGAIN) }
    }

    /// Tells whoever sleeps on the CQ of `endpoint`, or is about to, to poll again.
    pub(super) fn wake(&mut self, endpoint: Id) {
        let Some(id) = self.endpoints.0.get(&endpoint).and_then(|e| e.queue) else { return };
        let wait = self.personality(id).wait;
        let queue = self.queues.get(id);
        queue.has_news = true;
        if std::mem::take(&mut queue.is_armed)
            && wait != Wait::Mute
            && !(wait == Wait::Lossy && self.dice.one_in(WAKE_UPS_PER_LOSS))
            && let Some(bell) = &mut queue.bell
        {
            let rung = bell.write_all(&1u64.to_ne_bytes());
            require!(rung.is_ok(), "the wait fd was closed, but belongs to its CQ");
        }
    }

    /// Both ends, since either may be the only one that reads its CQ.
    pub(super) fn wake_flights_to(&mut self, target: Id) {
        let inbound = self.flights.iter().filter(|flight| flight.to == target);
        let mut senders: Vec<Id> = inbound.map(|flight| flight.from).collect();
        senders.dedup();
        for end in senders.into_iter().flat_map(|sender| [sender, target]) {
            self.wake(end);
        }
    }

    pub(super) fn complete(&mut self, completion: Completion) {
        let id = self.endpoints.get(completion.endpoint).queue.expect("it is enabled");
        let queue = self.queues.get(id);
        queue.used += usize::from(completion.context != 0);
        require!(queue.used <= queue.size, "overrun of a CQ of {} entries", queue.size);
        queue.entries.push_back(completion);
        self.wake(completion.endpoint);
    }

    /// The oldest entry, if it is of the kind asked for.
    fn pop(&mut self, id: Id, is_error: bool) -> Option<Completion> {
        let queue = self.queues.get(id);
        let entry = queue.entries.pop_front_if(|entry| (entry.error != 0) == is_error)?;
        queue.used -= usize::from(entry.context != 0);
        if let Some(endpoint) = self.endpoints.0.get_mut(&entry.endpoint)
            && let Some(context) = endpoint.contexts.remove(&entry.context)
        {
            context.check();
        }
        Some(entry)
    }

    pub fn read(&mut self, id: Id, count: usize) -> Outcome<Vec<Completion>> {
        self.progress(id);
        let entries: Vec<_> = (0..count).map_while(|_| self.pop(id, false)).collect();
        let queue = self.queues.get(id);
        queue.has_news = false;
        match queue.entries.front() {
            _ if !entries.is_empty() => Ok(entries),
            Some(next) if next.error != 0 => Err(FI_EAVAIL),
            _ => Err(FI_EAGAIN),
        }
    }

    pub fn read_error(&mut self, id: Id) -> Outcome<Completion> {
        self.pop(id, true).ok_or(FI_EAGAIN)
    }
}
