//! The traits that operations are generic over.

use bytemuck::Pod;

use super::{Buf, Frozen, Raw};

mod sealed {
    use super::Raw;

    /// Generic code can call a supertrait's methods, sealed or not, but it cannot make one of these.
    pub struct Key(pub(super) ());

    /// A type can be built only from a `Raw` that it gave, or from one of the same kind.
    pub trait Sealed {
        fn into_raw(self, _: Key) -> Raw;
        fn from_raw(raw: Raw, _: Key) -> Self;
    }
}

use sealed::Key;

#[inline(always)]
pub(crate) fn into_raw(buffer: impl Source) -> Raw {
    buffer.into_raw(Key(()))
}

#[inline(always)]
pub(crate) fn from_raw<B: Source>(raw: Raw) -> B {
    B::from_raw(raw, Key(()))
}

/// Memory that an operation can take over and read: a [`Buf`] or a [`Frozen`].
///
/// This trait is sealed.
pub trait Source: sealed::Sealed + Send + 'static {
    /// The type of the elements.
    type Element: Pod;
}

/// Memory that an operation can take over and write: a [`Buf`].
///
/// This trait is sealed.
pub trait Destination: Source {}

impl<T: Pod> sealed::Sealed for Buf<T> {
    #[inline(always)]
    fn into_raw(self, _: Key) -> Raw {
        self.raw
    }

    #[inline(always)]
    fn from_raw(raw: Raw, _: Key) -> Self {
        Self::new(raw)
    }
}

impl<T: Pod> sealed::Sealed for Frozen<T> {
    #[inline(always)]
    fn into_raw(self, _: Key) -> Raw {
        self.raw
    }

    #[inline(always)]
    fn from_raw(raw: Raw, _: Key) -> Self {
        Self::new(raw)
    }
}

impl<T: Pod> Source for Buf<T> {
    type Element = T;
}

impl<T: Pod> Source for Frozen<T> {
    type Element = T;
}

impl<T: Pod> Destination for Buf<T> {}
