//! Put and get of buffers that the operation owns.

use bytemuck::Pod;
use rma_core::error::{Cause, Result};
use rma_core::matching::Tag;
use rma_core::packet::Action;
use rma_core::transport::Direction;

use super::Remote;
use crate::engine::rma::{Plan, Site};
use crate::finish::{self};
use crate::memory::{Destination, Raw, Source, from_raw, into_raw};
use crate::operation::{Entry, Operation, Transfer};

impl<T: Pod> Remote<T> {
    /// Writes all of `buffer` at `offset`. Resolves when the target can see the data.
    ///
    /// If both sides are sets of [pages](crate::Pages), they must be equally long, here and in a get. Use
    /// [`slice`](Self::slice) to aim at a part of the remote one.
    ///
    /// A large put is copied by the progress task while you compute, and by you too once you await it.
    ///
    /// # Cancel safety
    ///
    /// The put goes on, and the buffer is freed when it ends.
    #[inline(always)]
    pub fn put<B: Source<Element = T>>(&self, offset: usize, buffer: B) -> Transfer<B> {
        self.transfer(Direction::Write, offset, into_raw(buffer), None)
    }

    /// Fills all of `buffer` from `offset`.
    ///
    /// # Cancel safety
    ///
    /// The get goes on, and the buffer is freed when it ends.
    #[inline(always)]
    pub fn get<B: Destination<Element = T>>(&self, offset: usize, buffer: B) -> Transfer<B> {
        self.transfer(Direction::Read, offset, into_raw(buffer), None)
    }

    /// A [`put`](Self::put), and after its data a notification with `tag`, which the target awaits
    /// with [`Peer::notified`](crate::Peer::notified).
    ///
    /// # Cancel safety
    ///
    /// The put and the notification go on.
    #[inline]
    pub fn put_notify<B: Source<Element = T>>(
        &self,
        offset: usize,
        buffer: B,
        tag: u64,
    ) -> Transfer<B> {
        self.transfer(Direction::Write, offset, into_raw(buffer), Some(tag))
    }

    /// A [`get`](Self::get), and then a notification with `tag`, which tells the target that the
    /// elements have been read and may change.
    ///
    /// # Cancel safety
    ///
    /// The get and the notification go on.
    #[inline]
    pub fn get_notify<B: Destination<Element = T>>(
        &self,
        offset: usize,
        buffer: B,
        tag: u64,
    ) -> Transfer<B> {
        self.transfer(Direction::Read, offset, into_raw(buffer), Some(tag))
    }

    #[inline(always)]
    fn transfer<B: Source>(
        &self,
        direction: Direction,
        offset: usize,
        mut raw: Raw,
        tag: Option<u64>,
    ) -> Transfer<B> {
        let is_done = raw.len() < self.attachment.inline_limit
            && raw.is_contiguous()
            && match (self.mapped(offset, raw.len() / size_of::<T>()), direction) {
                (Some((mapped, at)), Direction::Write) => mapped.write(at, raw.bytes()),
                (Some((mapped, at)), Direction::Read) => mapped.read(at, raw.bytes_mut()),
                (None, _) => false,
            };
        let entry = match is_done {
            true => match self.notify(raw, tag) {
                Ok(raw) => return self.ready(direction, from_raw(raw)),
                Err(entry) => entry,
            },
            false => self.enter_plain(direction, offset, raw, tag),
        };
        Operation::waiting(entry, finish::buffer)
    }

    /// Sends the notification, if any, of a transfer that was done inline. If it must wait, so does the buffer.
    #[inline(always)]
    pub(super) fn notify(&self, raw: Raw, tag: Option<u64>) -> std::result::Result<Raw, Entry> {
        match tag.map(|tag| self.handle().tag(tag)) {
            Some(tag) if !self.handle().lock().rma().try_notify(self.attachment.peer, tag) => {
                Err(self.enter_notice(raw, tag))
            }
            _ => Ok(raw),
        }
    }

    #[inline(never)]
    fn enter_notice(&self, raw: Raw, tag: Tag) -> Entry {
        crate::notification::enter(self.handle(), self.attachment.peer, Some(raw), tag)
    }

    #[inline(never)]
    fn enter_plain(
        &self,
        direction: Direction,
        offset: usize,
        raw: Raw,
        tag: Option<u64>,
    ) -> Entry {
        self.count(raw.len());
        let action = if direction == Direction::Write { Action::Put } else { Action::Get };
        let site = self.site(offset, raw.len() / size_of::<T>());
        self.enter_transfer(site, Plan::plain(action, raw.len()), Ok(raw), tag)
    }

    /// A transfer between two sets of pages moves all of both, so that no page keeps an earlier request's data unnoticed.
    fn check_sets(&self, buffer: &Raw) -> Result<()> {
        let (local, remote) = (buffer.len() / size_of::<T>(), self.len);
        match buffer.page_count() {
            Some(_) if local != remote => Err(Cause::UnequalSets { local, remote }.into()),
            _ => Ok(()),
        }
    }

    pub(super) fn enter_transfer(
        &self,
        mut site: Site<'_>,
        plan: Plan,
        buffer: Result<Raw>,
        tag: Option<u64>,
    ) -> Entry {
        if let (Ok(raw), true) = (&buffer, self.attachment.is_pages() && plan.has_no_layout()) {
            site.offset = self.check_sets(raw).and(site.offset);
        }
        let tag = tag.map(|tag| self.handle().tag(tag));
        let mut driver = match (tag, plan.action.reduce()) {
            (Some(_), _) => self.handle().lock(),
            (_, Some(_)) => self.lock_in_order(),
            _ => self.lock_lane(),
        };
        // The caller may compute from here on, and the progress task must then take over at once.
        if buffer.is_ok() && driver.rma().is_offloaded(&self.attachment, plan.positions.len()) {
            driver.ask_for_interrupt();
        }
        Entry::new(self.handle(), driver.rma().start_transfer(site, plan, buffer, tag))
    }
}
