//! [`Reducer`] and [`CustomReduction`].

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::amo::{Code, Number};

use crate::engine::collective::CustomFold;
use crate::memory::Raw;
use crate::word::from_bits;
use crate::{Reduction, Word};

/// A built-in fold, or a custom one.
type Folds = (Option<(Code, Number)>, Option<CustomFold>);

mod sealed {
    use super::{Folds, Raw};

    pub(crate) trait Sealed<T> {
        fn folds(&self) -> Folds;
        fn identity(&self) -> T;
        fn scale(&self, _contribution: &mut Raw) {}
    }
}

/// How a collective combines the elements of the ranks: a [`Reduction`], or a reference to a [`CustomReduction`].
///
/// This trait is sealed.
#[expect(private_bounds, reason = "that is the seal")]
pub trait Reducer<T>: sealed::Sealed<T> {}

#[inline(always)]
pub(super) fn folds_of<T>(how: &impl Reducer<T>) -> Folds {
    how.folds()
}

pub(super) fn identity_of<T>(how: &impl Reducer<T>) -> T {
    how.identity()
}

/// Applies the factor of a scaled sum to what this rank contributes.
#[inline(always)]
pub(super) fn scale<T>(how: &impl Reducer<T>, contribution: Option<&mut Raw>) {
    contribution.into_iter().for_each(|contribution| how.scale(contribution));
}

impl<T: Word> Reducer<T> for Reduction<T> {}

impl<T: Word> sealed::Sealed<T> for Reduction<T> {
    #[inline(always)]
    fn folds(&self) -> Folds {
        (Some((self.reduce.code, self.reduce.number)), None)
    }

    fn identity(&self) -> T {
        from_bits(self.reduce.identity())
    }

    #[inline(always)]
    fn scale(&self, contribution: &mut Raw) {
        if self.reduce.scale.is_some() {
            contribution.runs_mut(0..contribution.len()).for_each(|run| self.reduce.scale(run));
        }
    }
}

/// A reduction of the program's own, for any element type. Pass a reference to it to a collective.
///
/// ```
/// use rma_async::{CustomReduction, Result, World};
///
/// async fn rank(world: World) -> Result<()> {
///     // The least value, and the first rank that has it.
///     let least = CustomReduction::new([u64::MAX; 2], |left: [u64; 2], right| left.min(right));
///     let ours = [[7, 3, 3][world.rank()], world.rank() as u64];
///     assert_eq!(world.allreduce_value(ours, &least).await?, [3, 1]);
///     world.close().await
/// }
/// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
/// # Ok::<(), rma_async::Error>(())
/// ```
#[derive(Clone)]
pub struct CustomReduction<T> {
    identity: T,
    fold: CustomFold,
}

impl<T: Pod> CustomReduction<T> {
    /// `combine` must be associative, and the same on every rank. It need not be commutative, since its left side
    /// always comes from lower ranks than its right. `identity` is what an exclusive scan gives the first rank.
    ///
    /// `combine` runs in whichever thread awaits an operation or makes progress, with no lock held, and should not
    /// block. If it panics, the collective fails on that rank and on those that needed its result.
    pub fn new(identity: T, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let fold = move |ours: &mut [u8], theirs: &[u8], is_ours_first: bool| {
            let pairs =
                ours.chunks_exact_mut(size_of::<T>()).zip(theirs.chunks_exact(size_of::<T>()));
            for (element, operand) in pairs {
                let [ours, theirs] = [&*element, operand].map(bytemuck::pod_read_unaligned);
                let result =
                    if is_ours_first { combine(ours, theirs) } else { combine(theirs, ours) };
                element.copy_from_slice(bytemuck::bytes_of(&result));
            }
        };
        Self { identity, fold: Arc::new(Box::new(fold)) }
    }
}

impl<T: Pod> Reducer<T> for &CustomReduction<T> {}

impl<T: Pod> sealed::Sealed<T> for &CustomReduction<T> {
    fn folds(&self) -> Folds {
        (None, Some(self.fold.clone()))
    }

    fn identity(&self) -> T {
        self.identity
    }
}

impl<T> fmt::Debug for CustomReduction<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomReduction").finish_non_exhaustive()
    }
}
