//! What two ranks can know of each other's element type.

use std::any::TypeId;
use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// An element's size and, for the primitive numbers and the [named] types, its kind.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Element {
    size: u32,
    kind: u32,
}

const OTHER: u32 = 0;
const UNSIGNED: u32 = 1;
const SIGNED: u32 = 2;
const FLOAT: u32 = 3;

/// Defines each type, with its kind and its name.
macro_rules! named {
    ($($type:ident: $size:literal $kind:literal $name:literal,)*) => {
        /// The element types of arrays in other languages that Rust lacks. They are only moved.
        pub mod named {
            $(
                #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
                #[repr(transparent)]
                pub struct $type([u8; $size]);
            )*
        }

        #[inline(always)]
        fn kind_of_named<T: 'static>() -> u32 {
            $(if TypeId::of::<T>() == TypeId::of::<named::$type>() { $kind } else)* { OTHER }
        }

        fn name_of(element: Element) -> Option<&'static str> {
            match (element.size, element.kind) {
                $(($size, $kind) => Some($name),)*
                _ => None,
            }
        }
    };
}

named! {
    Float16: 2 3 "float16",
    Bfloat16: 2 4 "bfloat16",
    Complex64: 8 5 "complex64",
    Complex128: 16 5 "complex128",
    Bool: 1 6 "bool",
    Float8E4m3fn: 1 7 "float8_e4m3fn",
    Float8E4m3fnuz: 1 8 "float8_e4m3fnuz",
    Float8E5m2: 1 9 "float8_e5m2",
    Float8E5m2fnuz: 1 10 "float8_e5m2fnuz",
    Float8E8m0fnu: 1 11 "float8_e8m0fnu",
}

impl Element {
    #[inline(always)]
    pub fn of<T: 'static>() -> Self {
        const {
            assert!(size_of::<T>() > 0, "elements cannot be zero-sized");
            assert!(size_of::<T>() <= u32::MAX as usize, "elements must be smaller than 4 GiB");
            assert!(align_of::<T>() <= 64, "elements cannot be aligned to more than 64 bytes");
        }
        macro_rules! among {
            ($($t:ty),*) => { $(TypeId::of::<T>() == TypeId::of::<$t>())||* };
        }
        let kind = if among!(u8, u16, u32, u64, u128, usize) {
            UNSIGNED
        } else if among!(i8, i16, i32, i64, i128, isize) {
            SIGNED
        } else if among!(f32, f64) {
            FLOAT
        } else {
            kind_of_named::<T>()
        };
        Self { size: size_of::<T>() as u32, kind }
    }

    #[inline]
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// Types that we cannot name across processes, such as structs, are told apart by size alone.
    #[inline]
    pub fn fits(self, other: Self) -> bool {
        self.size == other.size
            && (self.kind == other.kind || self.kind == OTHER || other.kind == OTHER)
    }

    /// Of two element types that fit each other, returns the more specific.
    #[inline]
    pub fn or(self, other: Self) -> Self {
        if self.kind == OTHER { other } else { self }
    }

    /// Whether `bytes` is a whole number of elements. A peer may claim any size, zero too.
    #[inline]
    pub fn divides(self, bytes: usize) -> bool {
        let size = self.size();
        if size.is_power_of_two() {
            bytes & (size - 1) == 0
        } else {
            bytes.checked_rem(size) == Some(0)
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = name_of(*self) {
            return f.write_str(name);
        }
        let bits = u64::from(self.size) * 8;
        match self.kind {
            UNSIGNED => write!(f, "u{bits}"),
            SIGNED => write!(f, "i{bits}"),
            FLOAT => write!(f, "f{bits}"),
            _ => write!(f, "{}-byte values", self.size),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_one_size_are_told_apart_and_structs_only_by_size() {
        assert!(!Element::of::<u64>().fits(Element::of::<f64>()));
        assert!(!Element::of::<[u8; 4]>().fits(Element::of::<f64>()));
        assert!(Element::of::<[u8; 8]>().fits(Element::of::<f64>()));
        assert_eq!(Element::of::<i16>().to_string(), "i16");
    }

    #[test]
    fn a_named_type_fits_no_other_type_with_a_name() {
        let half = Element::of::<named::Float16>();
        assert!(!half.fits(Element::of::<named::Bfloat16>()) && !half.fits(Element::of::<u16>()));
        assert!(half.fits(half) && half.fits(Element::of::<[u8; 2]>()));
        assert_eq!(half.to_string(), "float16");
    }

    #[test]
    fn a_size_of_zero_divides_nothing() {
        assert!(!Element::default().divides(0));
        assert!(Element::of::<[u8; 3]>().divides(9));
        assert!(!Element::of::<u32>().divides(9));
    }
}
