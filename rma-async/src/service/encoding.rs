//! Requests and replies as CBOR.

use std::fmt::{self, Display};

use ciborium::de::Error as DecodeError;
use ciborium::ser::Error as EncodeError;
use serde::de::DeserializeOwned;
use serde::ser::{self, Serialize, Serializer};
use smallvec::{SmallVec, smallvec};

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>, String> {
    value.serialize(Check).map_err(|Refusal(why)| why)?;
    // This is room for a small message and its trailer.
    let mut bytes = Vec::with_capacity(256);
    match ciborium::into_writer(value, &mut bytes) {
        Ok(()) => Ok(bytes),
        Err(EncodeError::Value(why)) => Err(why),
        Err(EncodeError::Io(error)) => Err(error.to_string()),
    }
}

pub(super) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, String> {
    // A type that looks at a string without keeping it needs room for all of that string.
    let mut scratch: SmallVec<[u8; 256]> = smallvec![0; bytes.len()];
    match ciborium::de::from_reader_with_buffer(&mut bytes, &mut scratch) {
        Ok(value) if bytes.is_empty() => Ok(value),
        Ok(_) => Err(format!("{} bytes are left over", bytes.len())),
        Err(DecodeError::Semantic(_, why)) => Err(why),
        Err(DecodeError::RecursionLimitExceeded) => Err("it is nested too deeply".into()),
        Err(DecodeError::Io(_) | DecodeError::Syntax(_)) => Err("it is malformed".into()),
    }
}

/// Walks a value, and refuses one that would arrive as another: a `Some` whose content is written as
/// null, as `None` is. Each method tells whether its value is written so.
#[derive(Clone, Copy)]
struct Check;

#[derive(Debug)]
struct Refusal(String);

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Refusal {}

impl ser::Error for Refusal {
    fn custom<T: Display>(why: T) -> Self {
        Self(why.to_string())
    }
}

type IsNull = Result<bool, Refusal>;

/// Methods that look at none of their arguments.
macro_rules! constant {
    ($type:ty = $value:expr; $($name:ident($($argument:ty),*))*) => {$(
        fn $name(self, $(_: $argument),*) -> Result<$type, Refusal> {
            Ok($value)
        }
    )*};
}

impl Serializer for Check {
    type Ok = bool;
    type Error = Refusal;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    constant! { bool = true; serialize_none() serialize_unit() serialize_unit_struct(&'static str) }
    constant! {
        bool = false;
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64) serialize_bool(bool) serialize_char(char)
        serialize_str(&str) serialize_bytes(&[u8]) serialize_unit_variant(&'static str, u32, &'static str)
    }
    constant! {
        Self = Self;
        serialize_seq(Option<usize>) serialize_map(Option<usize>) serialize_tuple(usize)
        serialize_tuple_struct(&'static str, usize) serialize_struct(&'static str, usize)
        serialize_tuple_variant(&'static str, u32, &'static str, usize)
        serialize_struct_variant(&'static str, u32, &'static str, usize)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> IsNull {
        match value.serialize(self)? {
            true => Err(Refusal("it holds `Some(None)` or `Some(())`, which would arrive as `None`; use an enum there".into())),
            false => Ok(false),
        }
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> IsNull {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> IsNull {
        value.serialize(self).map(|_| false)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! compound {
    ($($trait:ident: $($name:ident($($key:ty)?))*;)*) => {$(
        impl ser::$trait for Check {
            type Ok = bool;
            type Error = Refusal;

            $(fn $name<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Result<(), Refusal> {
                value.serialize(Check).map(drop)
            })*

            fn end(self) -> IsNull {
                Ok(false)
            }
        }
    )*};
}

compound! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key() serialize_value();
    SerializeStruct: serialize_field(&'static str);
    SerializeStructVariant: serialize_field(&'static str);
}
