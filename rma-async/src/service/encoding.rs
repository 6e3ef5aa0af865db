//! Requests and replies as CBOR.

use std::fmt::{self, Display};

use cbor4ii::core::dec::{Error as Flaw, Read};
use cbor4ii::core::utils::SliceReader;
use cbor4ii::serde::{DecodeError, Deserializer, EncodeError};
use serde::de::DeserializeOwned;
use serde::ser::{self, Serialize, Serializer};

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>, String> {
    value.serialize(Check).map_err(|Refusal(why)| why)?;
    // This is room for a small message and its trailer.
    cbor4ii::serde::to_vec(Vec::with_capacity(256), value).map_err(|error| match error {
        EncodeError::Custom(why) => why.into(),
        EncodeError::Core(_) => "there is no memory for it".into(),
    })
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let mut decoder = Deserializer::new(SliceReader::new(bytes));
    let value = T::deserialize(&mut decoder).map_err(|error| match error {
        DecodeError::Custom(why) => why.into(),
        DecodeError::Core(Flaw::Mismatch { name, .. } | Flaw::RequireLength { name, .. }) => {
            format!("it has another kind of value where `{name}` is expected")
        }
        DecodeError::Core(Flaw::CastOverflow { name } | Flaw::ArithmeticOverflow { name, .. }) => {
            format!("it has a number that does not fit `{name}`")
        }
        DecodeError::Core(Flaw::DepthOverflow { .. }) => "it is nested too deeply".into(),
        DecodeError::Core(_) => "it is malformed".into(),
    })?;
    match decoder.into_inner().fill(usize::MAX).map_or(0, |rest| rest.as_ref().len()) {
        0 => Ok(value),
        left => Err(format!("{left} bytes are left over")),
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

    constant! { bool = true; serialize_none() }
    constant! {
        bool = false;
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64) serialize_bool(bool) serialize_char(char)
        serialize_unit() serialize_unit_struct(&'static str)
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
            true => Err(Refusal(
                "it holds `Some(None)`, which would arrive as `None`; use an enum there".into(),
            )),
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
