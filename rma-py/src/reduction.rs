//! Reductions by name.

use rma_async::{Reduction, Word};

use crate::error::{Result, invalid};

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
