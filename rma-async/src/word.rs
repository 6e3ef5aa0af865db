//! [`Word`], [`Integer`] and [`Reduction`].

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use rma_core::amo::{Amo, Code, Number};
use rma_core::reduce::Reduce;

mod sealed {
    pub(crate) trait Sealed {
        const NUMBER: super::Number;
    }
}

/// The element types that have atomics and reductions: `u32`, `i32`, `f32`, `u64`, `i64`, `f64`,
/// `usize` and `isize`.
///
/// This trait is sealed.
#[expect(private_bounds, reason = "that is the seal")]
pub trait Word: sealed::Sealed + Pod + PartialOrd + Send + Sync + fmt::Debug {}

/// The [`Word`]s that also have bitwise ones: all but the floats.
///
/// This trait is sealed.
pub trait Integer: Word {}

macro_rules! words {
    ($($type:ty: $number:ident $(+ $integer:ident)?),*) => {$(
        impl sealed::Sealed for $type {
            const NUMBER: Number = Number::$number;
        }
        impl Word for $type {}
        $(impl $integer for $type {})?
    )*};
}

words!(u32: U32 + Integer, i32: I32 + Integer, f32: F32, u64: U64 + Integer, i64: I64 + Integer, f64: F64);
#[cfg(target_pointer_width = "64")]
words!(usize: U64 + Integer, isize: I64 + Integer);

#[inline(always)]
pub(crate) fn to_bits<T: Word>(value: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u64::from_le_bytes(bytes)
}

#[inline(always)]
pub(crate) fn from_bits<T: Word>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

#[inline(always)]
pub(crate) fn amo<T: Word>(code: Code, operand: u64, expected: u64) -> Amo {
    Amo { code, number: T::NUMBER, operand, expected }
}

/// How an accumulate combines each of its elements with the one that it is aimed at, or a collective
/// those of the ranks. A collective also takes a [`CustomReduction`](crate::CustomReduction).
#[derive(Clone, Copy)]
pub struct Reduction<T> {
    pub(crate) reduce: Reduce,
    element: PhantomData<fn() -> T>,
}

impl<T: Word> Reduction<T> {
    /// Adds. Integers wrap.
    pub const SUM: Self = Self::new(Code::Add, None);
    /// Multiplies. Integers wrap.
    pub const PRODUCT: Self = Self::new(Code::Product, None);
    /// Keeps the lesser. Of a NaN and a number, the number stays.
    pub const MIN: Self = Self::new(Code::Min, None);
    /// Keeps the greater. Of a NaN and a number, the number stays.
    pub const MAX: Self = Self::new(Code::Max, None);
    /// Keeps the new element, or in an allreduce the last rank's. Unlike a put, this is atomic.
    pub const REPLACE: Self = Self::new(Code::Swap, None);

    const fn new(code: Code, scale: Option<u64>) -> Self {
        Self { reduce: Reduce { code, number: T::NUMBER, scale }, element: PhantomData }
    }

    /// Adds `scale` times each of the caller's elements. The product is rounded before it is added.
    pub fn scaled_sum(scale: T) -> Self {
        Self::new(Code::Add, Some(to_bits(scale)))
    }
}

impl<T: Integer> Reduction<T> {
    /// Bitwise and.
    pub const AND: Self = Self::new(Code::And, None);
    /// Bitwise or.
    pub const OR: Self = Self::new(Code::Or, None);
    /// Bitwise exclusive or.
    pub const XOR: Self = Self::new(Code::Xor, None);
}

impl<T> PartialEq for Reduction<T> {
    fn eq(&self, other: &Self) -> bool {
        self.reduce == other.reduce
    }
}

impl<T> Eq for Reduction<T> {}

impl<T: Word> fmt::Debug for Reduction<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Reduction");
        tuple.field(&self.reduce.code.name());
        self.reduce.scale.inspect(|&scale| _ = tuple.field(&from_bits::<T>(scale)));
        tuple.finish()
    }
}
