//! [`Pool`].
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::element::Element;
use rma_core::error::{Error, Result, invalid};

use super::foreign::{Foreign, Pinned};
use super::page_table::PageTable;
use super::{Pages, Raw, bytes_of};

/// Memory of the program's own, divided into pages. It is never copied or moved.
///
/// [`Endpoint::pool`](crate::Endpoint::pool) makes one. [`take`](Self::take) or [`alloc`](Self::alloc) gives a set of [`Pages`], which is a buffer
/// like any other. A page returns to the pool when its set has been dropped and no transfer or peer can touch it.
///
/// Clones share the pages. The memory's owner is dropped when the last clone and the last set are, on any thread.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let (here, there, owner) = (worlds[0].endpoint(), worlds[1].endpoint(), worlds[1].peer(0)?);
/// let pool = here.pool(vec![0f32; 64 * 1024], 1024)?;
/// let region = here.expose(pool.take([3, 17, 42])?)?;
///
/// // At the peer:
/// let mut ours = there.pool(vec![0f32; 8 * 1024], 1024)?.alloc(3).await?;
/// ours[1].fill(0.5);
/// owner.attach(region.token()).await?.put(0, ours).await?;
///
/// let pages = region.revoke().await?; // no access lands after this line
/// assert_eq!((pages.numbers()[1], pages[1][0]), (17, 0.5));
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
pub struct Pool<T> {
    table: Arc<PageTable>,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Pool<T> {
    pub(crate) fn of_owner<M>(memory: M, page_len: usize) -> Result<Self, (Error, M)>
    where
        M: AsMut<[T]> + Send + 'static,
    {
        let view = |memory: &mut M| bytemuck::cast_slice_mut::<T, u8>(memory.as_mut()).into();
        let (owner, bytes) = Pinned::new(memory, view);
        match check(bytes.len() / size_of::<T>(), page_len) {
            // SAFETY: the owner has lent the bytes exclusively (O1).
            Ok(()) => Ok(unsafe { Self::new(owner, bytes, page_len) }),
            Err(error) => Err((error, owner.into_inner())),
        }
    }

    /// # Safety
    ///
    /// As for `Endpoint::pool_from_raw_parts`.
    pub(crate) unsafe fn from_raw_parts(
        start: *mut T,
        len: usize,
        page_len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let start = NonNull::new(start).filter(|start| start.is_aligned());
        let start = start.ok_or_else(|| invalid("the pointer of a pool is null or misaligned"))?;
        let bytes = NonNull::slice_from_raw_parts(start.cast(), bytes_of::<T>(len)?);
        check(len, page_len)?;
        // SAFETY: the caller vouches for the bytes.
        Ok(unsafe { Self::new(Pinned::new(owner, |_| bytes).0, bytes, page_len) })
    }

    /// # Safety
    ///
    /// As for [`Foreign::new`], and the bytes are aligned for `T`.
    unsafe fn new(
        owner: Pinned<impl Send + 'static>,
        bytes: NonNull<[u8]>,
        page_len: usize,
    ) -> Self {
        // Checks the element type's size and alignment at compile time.
        Element::of::<T>();
        // SAFETY: the caller's promise is passed on.
        let memory = Arc::new(unsafe { Foreign::new(owner, bytes, true) });
        let table = PageTable::new(memory, page_len * size_of::<T>());
        Self { table: Arc::new(table), element: PhantomData }
    }

    /// Takes the pages with these numbers, in this order. They hold what they held.
    ///
    /// # Errors
    ///
    /// If a page is out of range, is named twice, or is already taken. The error names that page, and no page is taken.
    pub fn take(&self, numbers: impl IntoIterator<Item = usize>) -> Result<Pages<T>> {
        // One more than there are is sure to include a bad one.
        let numbers = numbers.into_iter().take(self.len() + 1).collect();
        self.table.take(numbers).map(|set| Pages::new(Raw::of_pages(set)))
    }

    /// Takes any `count` pages, and waits behind earlier calls until so many are free. `take` and `try_alloc` do not wait their turn. The pages hold what
    /// they held, so overwrite them before a peer may read them. With [`ProgressPlace::Manual`](crate::ProgressPlace::Manual), this wait moves no transfer on.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the pool has fewer, not counting those that are quarantined.
    ///
    /// # Cancel safety
    ///
    /// No page is taken.
    pub async fn alloc(&self, count: usize) -> Result<Pages<T>> {
        self.table.alloc(count).await.map(|set| Pages::new(Raw::of_pages(set)))
    }

    /// As [`alloc`](Self::alloc), without waiting.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if fewer are free.
    pub fn try_alloc(&self, count: usize) -> Result<Pages<T>> {
        self.table.try_alloc(count).map(|set| Pages::new(Raw::of_pages(set)))
    }

    /// The number of pages.
    #[expect(clippy::len_without_is_empty, reason = "a pool is never empty")]
    pub fn len(&self) -> usize {
        self.table.pages()
    }

    /// The number of elements in a page.
    pub fn page_len(&self) -> usize {
        self.table.page_bytes / size_of::<T>()
    }

    /// The number of pages that can be taken now.
    pub fn free(&self) -> usize {
        self.table.free()
    }

    /// The number of pages that are kept from the pool because a lost peer may still reach them by RDMA.
    pub fn quarantined(&self) -> usize {
        self.table.quarantined()
    }
}

fn check(len: usize, page_len: usize) -> Result<()> {
    match page_len > 0 && len > 0 && len.is_multiple_of(page_len) {
        true => Ok(()),
        false => Err(invalid(format!(
            "a pool needs one or more whole pages, but it has {len} elements and a page has {page_len}"
        ))),
    }
}

impl<T> Clone for Pool<T> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), element: PhantomData }
    }
}

impl<T: Pod> fmt::Debug for Pool<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("len", &self.len())
            .field("page_len", &self.page_len())
            .field("free", &self.free())
            .field("quarantined", &self.quarantined())
            .finish()
    }
}
