//! What the collectives of `World` share: reductions by name, and arrays that are read at the call.

use pyo3::prelude::*;
use rma_async::{Reduction, Word};

use crate::array::Array;
use crate::error::{Result, invalid};
use crate::keeper::swept;

pub(crate) trait Reducible: Word {
    fn reduction(name: &str) -> Result<Reduction<Self>>;
}

macro_rules! reducible {
    ($($type:ty),*; $names:tt) => { $(reducible!(@ $type; $names);)* };
    (@ $type:ty; [$($name:literal $constant:ident),*]) => {
        impl Reducible for $type {
            fn reduction(name: &str) -> Result<Reduction<Self>> {
                match name {
                    $($name => Ok(Reduction::$constant),)*
                    _ => Err(invalid(format!(
                        "the reduction {name:?} is not one of this dtype's: {}", [$($name),*].join(", ")
                    ))),
                }
            }
        }
    };
}

reducible!(f32, f64; ["sum" SUM, "product" PRODUCT, "min" MIN, "max" MAX, "replace" REPLACE]);
reducible!(u32, u64, i32, i64;
    ["sum" SUM, "product" PRODUCT, "min" MIN, "max" MAX, "replace" REPLACE, "and" AND, "or" OR, "xor" XOR]);

/// Lends `source` to `start`, which copies what it needs.
pub(crate) fn copied<T>(source: &Bound<'_, PyAny>, start: impl FnOnce(Array) -> Result<T>) -> Result<T> {
    swept(source.py(), || start(Array::new(source)?))
}
