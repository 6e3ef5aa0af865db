//! The element types, and the way from one at run time to Rust's type.

use std::ffi::CStr;
use std::fmt;

use pyo3::prelude::*;
use pyo3::types::PyString;
use rma_async::ErrorKind;

use crate::error::{Error, Result};
use crate::interpreter::{Helpers, call};

/// The Rust type that stands for a dtype.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F32,
    F64,
    Float16,
    Bfloat16,
    Complex64,
    Complex128,
    Bool,
    Float8E4m3fn,
    Float8E4m3fnuz,
    Float8E5m2,
    Float8E5m2fnuz,
    Float8E8m0fnu,
}

/// DLPack's `DLDataTypeCode`.
pub(crate) mod code {
    pub(crate) const INT: u8 = 0;
    pub(crate) const UINT: u8 = 1;
    pub(crate) const FLOAT: u8 = 2;
    pub(crate) const BFLOAT: u8 = 4;
    pub(crate) const COMPLEX: u8 = 5;
    pub(crate) const BOOL: u8 = 6;
    pub(crate) const E4M3FN: u8 = 10;
    pub(crate) const E4M3FNUZ: u8 = 11;
    pub(crate) const E5M2: u8 = 12;
    pub(crate) const E5M2FNUZ: u8 = 13;
    pub(crate) const E8M0FNU: u8 = 14;
}

#[derive(PartialEq, Eq)]
pub(crate) struct Description {
    pub(crate) name: &'static str,
    code: u8,
    pub(crate) size: usize,
    /// As the `struct` module writes it. A type that it lacks shows as unsigned.
    pub(crate) format: &'static CStr,
    pub(crate) storage: Storage,
}

macro_rules! dtypes {
    ($($constant:ident: $name:literal $code:ident $size:literal $format:literal $storage:ident;)*) => {
        impl Dtype {
            $(pub(crate) const $constant: Self = Self(&Description {
                name: $name, code: code::$code, size: $size, format: $format, storage: Storage::$storage,
            });)*
            const ALL: &[Self] = &[$(Self::$constant),*];
        }
    };
}

dtypes! {
    UINT8: "uint8" UINT 1 c"B" U8;
    UINT16: "uint16" UINT 2 c"H" U16;
    UINT32: "uint32" UINT 4 c"I" U32;
    UINT64: "uint64" UINT 8 c"Q" U64;
    INT8: "int8" INT 1 c"b" I8;
    INT16: "int16" INT 2 c"h" I16;
    INT32: "int32" INT 4 c"i" I32;
    INT64: "int64" INT 8 c"q" I64;
    E4M3FN: "float8_e4m3fn" E4M3FN 1 c"B" Float8E4m3fn;
    E4M3FNUZ: "float8_e4m3fnuz" E4M3FNUZ 1 c"B" Float8E4m3fnuz;
    E5M2: "float8_e5m2" E5M2 1 c"B" Float8E5m2;
    E5M2FNUZ: "float8_e5m2fnuz" E5M2FNUZ 1 c"B" Float8E5m2fnuz;
    E8M0FNU: "float8_e8m0fnu" E8M0FNU 1 c"B" Float8E8m0fnu;
    FLOAT16: "float16" FLOAT 2 c"e" Float16;
    BFLOAT16: "bfloat16" BFLOAT 2 c"H" Bfloat16;
    FLOAT32: "float32" FLOAT 4 c"f" F32;
    FLOAT64: "float64" FLOAT 8 c"d" F64;
    COMPLEX64: "complex64" COMPLEX 8 c"Zf" Complex64;
    COMPLEX128: "complex128" COMPLEX 16 c"Zd" Complex128;
    BOOL: "bool" BOOL 1 c"?" Bool;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Dtype(&'static Description);

impl Dtype {
    pub(crate) fn of_code(code: u8, size: usize) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| (dtype.code, dtype.size) == (code, size))
    }

    pub(crate) fn of_format(format: &[u8], size: usize) -> Option<Self> {
        let code = match format {
            [b'@' | b'=' | b'<', rest @ ..] => rest,
            _ => format,
        };
        let code = match code {
            b"B" | b"c" | b"H" | b"I" | b"L" | b"Q" | b"N" => code::UINT,
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => code::INT,
            b"e" | b"f" | b"d" => code::FLOAT,
            b"Zf" | b"Zd" => code::COMPLEX,
            b"?" => code::BOOL,
            _ => return None,
        };
        Self::of_code(code, size)
    }

    /// The error for `what`, which is none of these.
    pub(crate) fn unknown(what: impl fmt::Display) -> Error {
        let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name).collect();
        let names = names.join(", ");
        Error::new(
            ErrorKind::Mismatch,
            format!("the dtype {what} is not supported; use one of {names}, in native byte order"),
        )
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self.code, code::INT | code::UINT)
    }

    /// The error for an operation that only takes the dtypes `which`.
    pub(crate) fn refused(self, which: &str) -> Error {
        Error::new(ErrorKind::Mismatch, format!("this needs {which}, but the dtype is {self}"))
    }

    /// Fails unless an array of this dtype can be used with memory of `theirs`.
    pub(crate) fn require(self, theirs: Self) -> Result<()> {
        if self == theirs {
            return Ok(());
        }
        let message = format!("the array has the dtype {self}, but this needs {theirs}");
        Err(Error::new(ErrorKind::Mismatch, message))
    }
}

impl std::ops::Deref for Dtype {
    type Target = Description;

    fn deref(&self) -> &Description {
        self.0
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl FromPyObject<'_, '_> for Dtype {
    type Error = PyErr;

    fn extract(dtype: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let named = |name: &Bound<'_, PyAny>| {
            let name = name.cast::<PyString>().ok()?.to_str().ok()?;
            Self::ALL.iter().copied().find(|dtype| dtype.name == name)
        };
        if let Some(dtype) = named(&dtype) {
            return Ok(dtype);
        }
        let name = call(dtype.py(), &Helpers::get(dtype.py()).dtype_name, (dtype,))?;
        Ok(named(&name).ok_or_else(|| Self::unknown(format!("{name:?}")))?)
    }
}

/// Evaluates `$body`, a `Result`, with `$t` as the Rust type of `$dtype`. The first word says which dtypes are allowed.
macro_rules! typed {
    (any $dtype:expr, $t:ident => $body:expr) => {
        typed!(@named $dtype, $t, $body, Float16 Bfloat16 Complex64 Complex128 Bool
            Float8E4m3fn Float8E4m3fnuz Float8E5m2 Float8E5m2fnuz Float8E8m0fnu)
    };
    (@named $dtype:expr, $t:ident, $body:expr, $($named:ident)*) => {
        typed!(@ $dtype, $t, $body, "", U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64
            $(, $named rma_core::element::named::$named)*)
    };
    (number $dtype:expr, $t:ident => $body:expr) => {
        typed!(@ $dtype, $t, $body, "an integer, float32 or float64",
            U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64)
    };
    (word $dtype:expr, $t:ident => $body:expr) => {
        typed!(@ $dtype, $t, $body, "an integer or a float of 32 or 64 bits",
            U32 u32, U64 u64, I32 i32, I64 i64, F32 f32, F64 f64)
    };
    (integer $dtype:expr, $t:ident => $body:expr) => {
        typed!(@ $dtype, $t, $body, "an integer of 32 or 64 bits", U32 u32, U64 u64, I32 i32, I64 i64)
    };
    (@ $dtype:expr, $t:ident, $body:expr, $which:literal, $($storage:ident $type:ty),*) => {{
        let dtype: $crate::dtype::Dtype = $dtype;
        let result: $crate::error::Result<_> = match dtype.storage {
            $($crate::dtype::Storage::$storage => {
                type $t = $type;
                $body
            })*
            #[allow(unreachable_patterns)]
            _ => Err(dtype.refused($which)),
        };
        result
    }};
}

pub(crate) use typed;

/// What [`typed`] gives.
pub(crate) trait Element: rma_async::Pod + Send + Sync + Unpin {}

impl<T: rma_async::Pod + Send + Sync + Unpin> Element for T {}

/// A value of a Rust type that depends on a dtype, which its holder knows.
pub(crate) type Erased = Box<dyn std::any::Any + Send + Sync>;
