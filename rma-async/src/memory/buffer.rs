//! The traits that operations are generic over.

use bytemuck::Pod;

use super::{Buf, Frozen, FrozenPages, Pages, Raw};

mod sealed {
    use super::Raw;

    /// A buffer type may be built only from a `Raw` that came from it, or from a `Raw` of the same kind.
    ///
    /// This trait must not be `pub`: generic code in any crate can call the methods of a public supertrait.
    pub(crate) trait Sealed {
        fn into_raw(self) -> Raw;
        fn from_raw(raw: Raw) -> Self;
    }
}

#[inline(always)]
pub(crate) fn into_raw(buffer: impl Source) -> Raw {
    buffer.into_raw()
}

#[inline(always)]
pub(crate) fn from_raw<B: Source>(raw: Raw) -> B {
    B::from_raw(raw)
}

/// Memory that an operation can take over and read: a [`Buf`], a [`Frozen`], [`Pages`] or [`FrozenPages`].
///
/// This trait is sealed.
#[expect(private_bounds, reason = "that is the seal")]
pub trait Source: sealed::Sealed + Send + 'static {
    /// The type of the elements.
    type Element: Pod;
}

/// Memory that an operation can take over and write: a [`Buf`] or [`Pages`].
///
/// This trait is sealed.
pub trait Destination: Source {}

macro_rules! sources {
    ($($type:ident)*) => {$(
        impl<T: Pod> sealed::Sealed for $type<T> {
            #[inline(always)]
            fn into_raw(self) -> Raw {
                self.raw
            }

            #[inline(always)]
            fn from_raw(raw: Raw) -> Self {
                Self::new(raw)
            }
        }

        impl<T: Pod> Source for $type<T> {
            type Element = T;
        }
    )*};
}

sources!(Buf Frozen Pages FrozenPages);

impl<T: Pod> Destination for Buf<T> {}

impl<T: Pod> Destination for Pages<T> {}
