//! [`Patch`].

use std::fmt;

use bytemuck::Pod;
use futures::future::Either;
use rma_core::error::{Cause, Result};

use super::blocks::{Cut, Ranges, volume};
use crate::{Buf, Failed, Layout, Operation, Reduction, Remote, Selection, Word, World};

/// A box of elements of an [`OpenArray`](super::OpenArray), on whichever ranks have them.
///
/// Its operations start at their call, as those of a [`Remote`] do, and go on if their futures are dropped. Their data is the
/// elements of the box with no gaps, with the last index varying fastest. A patch can be used again and again until the array
/// is synchronised or closed. After that its operations fail with [`OutsideEpoch`](crate::ErrorKind::OutsideEpoch).
pub struct Patch<T, const N: usize> {
    world: World,
    ranges: Ranges<N>,
    pieces: Vec<Piece<T, N>>,
}

/// The elements of a patch that one rank has.
struct Piece<T, const N: usize> {
    /// From the first of them to the last, in that rank's block.
    remote: Remote<T>,
    far: Option<Layout<T>>,
    /// Where they lie in the patch.
    cut: Cut<N>,
    near: Option<Layout<T>>,
}

impl<T: Pod, const N: usize> Piece<T, N> {
    fn selection(&self) -> Selection<'_, T> {
        self.far.as_ref().map_or(self.remote.select_all(), |far| self.remote.select(far))
    }
}

impl<T: Pod, const N: usize> Patch<T, N> {
    pub(super) fn new(world: World, ranges: Ranges<N>) -> Self {
        Self { world, ranges, pieces: Vec::new() }
    }

    /// Adds the elements in `block`, which is all of `remote`.
    pub(super) fn add(&mut self, block: &Ranges<N>, remote: &Remote<T>) -> Result<()> {
        let (there, cut) = (Cut::new(block, &self.ranges), Cut::new(&self.ranges, block));
        let (remote, far, near) = (remote.slice(there.span())?, there.layout()?, cut.layout()?);
        self.pieces.push(Piece { remote, far, cut, near });
        Ok(())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        volume(&self.ranges)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn check(&self, local: usize) -> Result<()> {
        let remote = self.len();
        if local == remote { Ok(()) } else { Err(Cause::Unequal { local, remote }.into()) }
    }

    /// Fills `buffer`, which has as many elements as the patch. A patch on one rank lands in place. Otherwise each
    /// rank's piece is copied into the buffer as the future is awaited.
    ///
    /// # Cancel safety
    ///
    /// The get goes on, and the buffer is freed.
    pub fn get(
        &self,
        mut buffer: Buf<T>,
    ) -> impl Future<Output = Result<Buf<T>, Failed<Buf<T>>>> + use<T, N> {
        let checked = self.check(buffer.len());
        if let (Ok(()), [piece]) = (&checked, &self.pieces[..]) {
            return Either::Left(piece.selection().get(0, buffer));
        }
        let start = |piece: &Piece<T, N>| {
            Ok((piece.selection().get(0, self.world.buf(piece.cut.len())?), piece.cut.clone()))
        };
        let gets = checked.and_then(|()| self.pieces.iter().map(start).collect::<Result<Vec<_>>>());
        Either::Right(async move {
            let (mut result, gets) =
                (gets.as_ref().map(drop).map_err(Clone::clone), gets.unwrap_or_default());
            for (get, cut) in gets {
                result = result.and(
                    get.await.map(|piece| cut.scatter(&piece, &mut buffer)).map_err(Into::into),
                );
            }
            match result {
                Ok(()) => Ok(buffer),
                Err(error) => Err(Failed::new(error, Some(buffer))),
            }
        })
    }

    /// Writes `data`, which has as many elements as the patch, and is used or copied during the call.
    ///
    /// # Cancel safety
    ///
    /// The put goes on, and the next synchronisation waits for it.
    pub fn put(&self, data: &[T]) -> impl Future<Output = Result<()>> + use<T, N> {
        all(self.start(data, |selection, data| selection.put_slice(0, data)))
    }

    fn start(
        &self,
        data: &[T],
        start: impl Fn(Selection<'_, T>, &[T]) -> Operation<()>,
    ) -> Vec<Operation<()>> {
        if let Err(error) = self.check(data.len()) {
            // As for any operation, a flush reports the error if the future is dropped.
            let entry = match self.pieces.first() {
                Some(piece) => piece.remote.enter_failed(&error),
                None => crate::operation::Entry::failed(self.world.handle(), None, &error),
            };
            return vec![Operation::failed(entry, error)];
        }
        let each = |piece: &Piece<T, N>| {
            let whole = piece.selection();
            start(
                piece.near.as_ref().map_or(whole, |near| whole.select_local(near)),
                &data[piece.cut.span()],
            )
        };
        self.pieces.iter().map(each).collect()
    }
}

impl<T: Word, const N: usize> Patch<T, N> {
    /// As [`put`](Self::put), but combines each element as [`Remote::accumulate`] does.
    ///
    /// # Cancel safety
    ///
    /// The accumulate goes on, and the next synchronisation waits for it.
    pub fn accumulate(
        &self,
        data: &[T],
        how: Reduction<T>,
    ) -> impl Future<Output = Result<()>> + use<T, N> {
        all(self.start(data, |selection, data| selection.accumulate_slice(0, data, how)))
    }
}

/// Awaits even those that follow a failure, so that no flush reports the same failure again.
async fn all(operations: Vec<Operation<()>>) -> Result<()> {
    let mut result = Ok(());
    for operation in operations {
        result = result.and(operation.await);
    }
    result
}

impl<T, const N: usize> fmt::Debug for Patch<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Patch").field("ranges", &self.ranges).finish_non_exhaustive()
    }
}
