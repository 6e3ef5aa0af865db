//! [`Pages`] and [`FrozenPages`].

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut, Range};

use bytemuck::Pod;
use rma_core::error::{Cause, Result};

use super::Raw;
use super::page_table::PageSet;

/// A set of pages of a [`Pool`](crate::Pool), which is yours alone while you hold it. `pages[i]` is the slice of its `i`th page.
///
/// To an operation it is one array: the elements of its pages, in their order. It can be the source or the destination of any
/// transfer or message, and it can be [exposed](crate::Endpoint::expose). Dropping it returns the pages to their pool.
pub struct Pages<T> {
    pub(super) raw: Raw,
    element: PhantomData<fn() -> T>,
}

/// A set of pages that is read-only and cheap to clone, so that many operations and peers can read it at once
/// while you do too. [`Pages::freeze`] makes one. The pages return to their pool with the last clone.
pub struct FrozenPages<T> {
    pub(super) raw: Raw,
    element: PhantomData<fn() -> T>,
}

macro_rules! readable {
    ($($type:ident)*) => {$(
        impl<T: Pod> $type<T> {
            pub(super) fn new(raw: Raw) -> Self {
                Self { raw, element: PhantomData }
            }

            fn set(&self) -> &PageSet {
                self.raw.page_set().expect("it came from a pool")
            }

            /// The bytes of the page at `index`.
            #[track_caller]
            fn bytes_at(&self, index: usize) -> Range<usize> {
                let (len, page) = (self.len(), self.set().table.page_bytes);
                assert!(index < len, "there is no page at index {index} in a set of {len}");
                index * page..(index + 1) * page
            }

            /// The number that each page has in the pool.
            pub fn numbers(&self) -> &[usize] {
                &self.set().numbers
            }

            /// The number of pages.
            pub fn len(&self) -> usize {
                self.numbers().len()
            }

            /// Whether there are no pages.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The number of elements in a page.
            pub fn page_len(&self) -> usize {
                self.set().table.page_bytes / size_of::<T>()
            }

            /// The pages, in their order.
            pub fn iter(&self) -> impl Iterator<Item = &[T]> {
                let page_len = self.page_len();
                let runs = self.raw.runs(0..self.raw.len());
                runs.flat_map(move |run| bytemuck::cast_slice(run).chunks_exact(page_len))
            }
        }

        impl<T: Pod> Index<usize> for $type<T> {
            type Output = [T];

            fn index(&self, index: usize) -> &[T] {
                bytemuck::cast_slice(self.raw.runs(self.bytes_at(index)).next().expect(ONE_RUN))
            }
        }

        impl<T: Pod> fmt::Debug for $type<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type))
                    .field("numbers", &self.numbers())
                    .field("page_len", &self.page_len())
                    .finish()
            }
        }
    )*};
}

readable!(Pages FrozenPages);

const ONE_RUN: &str = "a page is one run";

impl<T: Pod> Pages<T> {
    /// The pages, in their order. They can go to different threads.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut [T]> {
        let (page_len, len) = (self.page_len(), self.raw.len());
        let runs = self.raw.runs_mut(0..len);
        runs.flat_map(move |run| bytemuck::cast_slice_mut(run).chunks_exact_mut(page_len))
    }

    /// Splits off the pages from index `at` on. Each part returns to the pool by itself.
    ///
    /// # Errors
    ///
    /// If `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        if at > self.len() {
            return Err(Cause::NoSuchIndex { index: at, pages: self.len() }.into());
        }
        let [front, back] = PageSet::regroup(&[self.set()], at).map(Raw::of_pages);
        self.raw = front;
        Ok(Self::new(back))
    }

    /// Adds the pages of `tail` to the end.
    ///
    /// # Errors
    ///
    /// Gives `tail` back if it is of another pool.
    pub fn join(&mut self, tail: Self) -> std::result::Result<(), Self> {
        if !std::sync::Arc::ptr_eq(&self.set().table, &tail.set().table) {
            return Err(tail);
        }
        let [all, _] = PageSet::regroup(&[self.set(), tail.set()], self.len() + tail.len());
        self.raw = Raw::of_pages(all);
        Ok(())
    }

    /// Makes this read-only and cheap to clone, with no copy.
    pub fn freeze(self) -> FrozenPages<T> {
        FrozenPages::new(self.raw.freeze())
    }
}

impl<T: Pod> IndexMut<usize> for Pages<T> {
    fn index_mut(&mut self, index: usize) -> &mut [T] {
        let bytes = self.bytes_at(index);
        bytemuck::cast_slice_mut(self.raw.runs_mut(bytes).next().expect(ONE_RUN))
    }
}

impl<T: Pod> FrozenPages<T> {
    /// Gives back the [`Pages`] that were frozen.
    ///
    /// # Errors
    ///
    /// Gives `self` back while another clone or an operation holds the pages, or if they are quarantined.
    pub fn thaw(self) -> std::result::Result<Pages<T>, Self> {
        self.raw.thaw().map(Pages::new).map_err(Self::new)
    }
}

impl<T: Pod> Clone for FrozenPages<T> {
    fn clone(&self) -> Self {
        Self::new(self.raw.share(0, self.raw.len()))
    }
}
