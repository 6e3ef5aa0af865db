//! Put and get of ordinary slices and values. On a mapping these copy once, at the call; otherwise
//! they go through a buffer from the heap.

use bytemuck::Pod;
use rma_core::error::{Result, system};
use rma_core::packet::Action;
use rma_core::transport::Direction;

use super::Remote;
use crate::engine::rma::Plan;
use crate::finish::{self};
use crate::memory::Fill;
use crate::operation::{Entry, Operation};

impl<T: Pod> Remote<T> {
    /// Writes a copy of `data` at `offset`. The copy is made during the call, so for large data
    /// prefer [`put`](Self::put). Resolves when the target can see it.
    ///
    /// # Cancel safety
    ///
    /// The put goes on.
    #[inline(always)]
    pub fn put_slice(&self, offset: usize, data: &[T]) -> Operation<()> {
        if self.write_inline(offset, data) {
            return self.ready(Direction::Write, ());
        }
        let bytes = bytemuck::cast_slice(data);
        Operation::waiting(self.staged(offset, data.len(), Some(bytes)), finish::done)
    }

    /// Writes `value` at `offset`. It is not atomic: see [`store`](Self::store) for that.
    ///
    /// # Cancel safety
    ///
    /// The put goes on.
    #[inline(always)]
    pub fn put_value(&self, offset: usize, value: T) -> Operation<()> {
        self.put_slice(offset, &[value])
    }

    /// Reads `len` elements from `offset` into a new `Vec`. For large data prefer
    /// [`get`](Self::get), which copies in the background.
    ///
    /// # Cancel safety
    ///
    /// The result is discarded.
    pub fn get_vec(&self, offset: usize, len: usize) -> Operation<Vec<T>> {
        if let Some((mapped, at)) = self.mapped(offset, len) {
            let mut data = zeroed(len);
            if data.as_mut().map_or(true, |data| mapped.read(at, bytemuck::cast_slice_mut(data))) {
                return data
                    .map_or_else(Operation::refused, |data| self.ready(Direction::Read, data));
            }
        }
        Operation::waiting(self.staged(offset, len, None), |wait| {
            finish::raw(wait).map(|staged| {
                let staged = staged?;
                let mut data = zeroed(staged.len() / size_of::<T>())?;
                bytemuck::cast_slice_mut(&mut data).copy_from_slice(staged.bytes());
                Ok(data)
            })
        })
    }

    /// Reads the element at `offset`. It is not atomic: see [`load`](Self::load) for that.
    ///
    /// # Cancel safety
    ///
    /// The result is discarded.
    #[inline(always)]
    pub fn get_value(&self, offset: usize) -> Operation<T> {
        let mut value = T::zeroed();
        if self
            .mapped(offset, 1)
            .is_some_and(|(mapped, at)| mapped.read(at, bytemuck::bytes_of_mut(&mut value)))
        {
            return self.ready(Direction::Read, value);
        }
        Operation::waiting(self.staged(offset, 1, None), finish::value)
    }

    #[inline(always)]
    pub(crate) fn write_inline(&self, offset: usize, data: &[T]) -> bool {
        self.mapped(offset, data.len())
            .is_some_and(|(mapped, at)| mapped.write(at, bytemuck::cast_slice(data)))
    }

    /// Puts `data` if there is any, and otherwise gets.
    #[inline(never)]
    fn staged(&self, offset: usize, len: usize, data: Option<&[u8]>) -> Entry {
        self.count(len.min(self.len) * size_of::<T>());
        let (site, heap) = (self.site(offset, len), &self.handle().heap);
        let buffer = site.offset.clone().and_then(|_| match data {
            Some(data) => heap.copy_of(data),
            None => heap.allocate(len * size_of::<T>(), Fill::Anything),
        });
        let action = if data.is_some() { Action::Put } else { Action::Get };
        self.enter_transfer(
            site,
            Plan::plain(action, len.saturating_mul(size_of::<T>())),
            buffer,
            None,
        )
    }
}

fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| system(format!("allocate a Vec of {len} elements"), rustix::io::Errno::NOMEM))
}
