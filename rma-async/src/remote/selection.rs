//! [`Selection`].

use std::fmt;

use bytemuck::Pod;
use rma_core::error::{Cause, Result, within};
use rma_core::packet::Action;
use rma_core::transport::Direction;

use super::Remote;
use crate::engine::rma::{Plan, Site};
use crate::finish::{self};
use crate::memory::{Entry, Near, Place, Raw, Stop, from_raw, into_raw};
use crate::{Destination, Layout, Operation, Reduction, Source, Transfer, Word};

/// A [`Remote`] with a [`Layout`] for either side of an operation, or both.
///
/// The selected elements of the buffer pair up with those of the remote side, in their order. A side
/// with no layout is contiguous: all of the buffer, or as many elements as the other side selects.
/// `offset` shifts the remote side.
///
/// An operation fails, and moves nothing, if a layout leaves its side, if one that is written to
/// selects an element twice, or if the sides differ in length.
///
/// ```
/// use rma_async::Layout;
///
/// # futures::executor::block_on(async {
/// # let world = rma_async::World::local(1)?.remove(0);
/// # let remote = world.expose(world.buf_from(&[10, 11, 12, 13, 14])?)?;
/// let (wanted, every_other) = (Layout::elements([4, 0, 3])?, Layout::strided(1, &[(3, 2)])?);
/// let ours = remote.select(&wanted).select_local(&every_other).get(0, world.buf(5)?).await?;
/// assert_eq!(*ours, [14, 0, 10, 0, 13]);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
#[must_use]
#[derive(Clone, Copy)]
pub struct Selection<'a, T> {
    pub(super) remote: &'a Remote<T>,
    pub(super) far: Option<&'a Layout<T>>,
    pub(super) near: Option<&'a Layout<T>>,
}

impl<T: Pod> Remote<T> {
    pub(crate) fn select_all(&self) -> Selection<'_, T> {
        Selection { remote: self, far: None, near: None }
    }

    /// Aims an operation at the elements of this that `layout` selects.
    pub fn select<'a>(&'a self, layout: &'a Layout<T>) -> Selection<'a, T> {
        Selection { far: Some(layout), ..self.select_all() }
    }

    /// Has an operation use only the elements of its buffer that `layout` selects.
    pub fn select_local<'a>(&'a self, layout: &'a Layout<T>) -> Selection<'a, T> {
        self.select_all().select_local(layout)
    }
}

impl<'a, T: Pod> Selection<'a, T> {
    /// Has the operation use only the elements of its buffer that `layout` selects.
    pub fn select_local(self, layout: &'a Layout<T>) -> Self {
        Self { near: Some(layout), ..self }
    }

    /// As [`Remote::put`].
    ///
    /// # Cancel safety
    ///
    /// The put goes on, and the buffer is freed when it ends.
    pub fn put<B: Source<Element = T>>(self, offset: usize, buffer: B) -> Transfer<B> {
        self.transfer(Action::Put, offset, buffer, None)
    }

    /// As [`Remote::get`]. The rest of the buffer stays as it is.
    ///
    /// # Cancel safety
    ///
    /// The get goes on, and the buffer is freed when it ends.
    pub fn get<B: Destination<Element = T>>(self, offset: usize, buffer: B) -> Transfer<B> {
        self.transfer(Action::Get, offset, buffer, None)
    }

    /// As [`Remote::put_notify`].
    ///
    /// # Cancel safety
    ///
    /// The put and the notification go on.
    pub fn put_notify<B: Source<Element = T>>(
        self,
        offset: usize,
        buffer: B,
        tag: u64,
    ) -> Transfer<B> {
        self.transfer(Action::Put, offset, buffer, Some(tag))
    }

    /// As [`Remote::get_notify`].
    ///
    /// # Cancel safety
    ///
    /// The get and the notification go on.
    pub fn get_notify<B: Destination<Element = T>>(
        self,
        offset: usize,
        buffer: B,
        tag: u64,
    ) -> Transfer<B> {
        self.transfer(Action::Get, offset, buffer, Some(tag))
    }

    /// The number of bytes that move, if they may.
    pub(super) fn check(self, action: Action, offset: usize, buffer_len: usize) -> Result<usize> {
        self.near.map_or(Ok(()), |near| near.check(buffer_len, 0, action.fetches()))?;
        let local = self.near.map_or(buffer_len, Layout::len);
        match self.far {
            None => within(self.remote.len, offset, local)?,
            Some(far) if far.len() == local => {
                far.check(self.remote.len, offset, action.writes())?
            }
            Some(far) => return Err(Cause::Unequal { local, remote: far.len() }.into()),
        }
        Ok(local * size_of::<T>())
    }

    /// Does it at once if the region is mapped.
    pub(super) fn inline(
        self,
        action: Action,
        offset: usize,
        near: Near<'_>,
        len: usize,
    ) -> std::result::Result<(), Stop> {
        let (mapped, offset) = self.remote.mapped(offset, 0).ok_or(Stop::Refused)?;
        let far = Place { shape: self.far.map(|far| &*far.shape), offset, position: 0 };
        let near = near.at(self.near.map(|near| &*near.shape), 0);
        let is_atomic = action.reduce().is_some();
        (!is_atomic || mapped.is_in_order()).then_some(()).ok_or(Stop::Refused)?;
        let outcome = mapped.with_view(Entry::New, |view| view.perform(action, far, near, len));
        if is_atomic && mapped.must_poke_after_stores() {
            self.remote.handle().poke(self.remote.attachment.peer);
        }
        outcome
    }

    fn transfer<B: Source>(
        self,
        action: Action,
        offset: usize,
        buffer: B,
        tag: Option<u64>,
    ) -> Transfer<B> {
        let mut raw = into_raw(buffer);
        let checked = self.check(action, offset, raw.len() / size_of::<T>());
        self.remote.count(*checked.as_ref().unwrap_or(&0));
        let outcome = match checked {
            Ok(len) if len < self.remote.attachment.inline_limit && raw.is_contiguous() => {
                let near = match action.fetches() {
                    true => Near::destination(raw.bytes_mut()),
                    false => Near::source(raw.bytes()),
                };
                self.inline(action, offset, near, len)
            }
            _ => Err(Stop::Refused),
        };
        let direction = if action.fetches() { Direction::Read } else { Direction::Write };
        let entry = match outcome {
            Ok(()) => match self.remote.notify(raw, tag) {
                Ok(raw) => return self.remote.ready(direction, from_raw(raw)),
                Err(entry) => entry,
            },
            Err(stop) => self.enter(action, offset, checked, stop, Ok(raw), tag),
        };
        Operation::waiting(entry, finish::buffer)
    }

    /// Gives the engine what `stop` has left undone of the bytes that were `checked`.
    pub(super) fn enter(
        self,
        action: Action,
        offset: usize,
        checked: Result<usize>,
        stop: Stop,
        buffer: Result<Raw>,
        tag: Option<u64>,
    ) -> crate::operation::Entry {
        let (site, plan) = self.aim(action, offset, checked, stop);
        self.remote.enter_transfer(site, plan, buffer, tag)
    }

    pub(super) fn aim(
        self,
        action: Action,
        offset: usize,
        checked: Result<usize>,
        stop: Stop,
    ) -> (Site<'a>, Plan) {
        let [near, far] = [self.near, self.far].map(|side| side.map(|layout| layout.shape.clone()));
        let done = if let Stop::Blocked(done, _) = stop { done } else { 0 };
        let plan = Plan { action, near, far, positions: done..*checked.as_ref().unwrap_or(&0) };
        let mut site = self.remote.site(offset, 0);
        site.offset = checked.and(site.offset);
        (site, plan)
    }
}

impl<T: Word> Selection<'_, T> {
    /// As [`Remote::accumulate`].
    ///
    /// # Cancel safety
    ///
    /// The accumulate goes on, and the buffer is freed when it ends.
    pub fn accumulate<B: Source<Element = T>>(
        self,
        offset: usize,
        buffer: B,
        how: Reduction<T>,
    ) -> Transfer<B> {
        self.transfer(Action::Accumulate(how.reduce), offset, buffer, None)
    }

    /// As [`Remote::get_accumulate`]. Both sides are written to.
    ///
    /// # Cancel safety
    ///
    /// The accumulate goes on, and the buffer is freed when it ends.
    pub fn get_accumulate<B: Destination<Element = T>>(
        self,
        offset: usize,
        buffer: B,
        how: Reduction<T>,
    ) -> Transfer<B> {
        self.transfer(Action::GetAccumulate(how.reduce), offset, buffer, None)
    }
}

impl<T: Pod> fmt::Debug for Selection<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Selection")
            .field("remote", self.remote)
            .field("layout", &self.far)
            .field("local_layout", &self.near)
            .finish()
    }
}
