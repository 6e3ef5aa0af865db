//! Python's plain values as those of CBOR, in which services speak.

use cbor4ii::core::Value;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::Object;
use crate::error::{Result, invalid};
use crate::token::Token;

/// A value that holds itself is stopped here.
const DEEPEST: usize = 100;

pub(crate) fn encode(object: &Bound<'_, PyAny>, depth: usize) -> Result<Value> {
    let inner = |object: Bound<'_, PyAny>| encode(&object, depth + 1);
    Ok(if depth > DEEPEST {
        return Err(invalid(format!("the request is nested more than {DEEPEST} deep")));
    } else if object.is_none() {
        Value::Null
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Value::Bool(flag.is_true())
    } else if object.is_instance_of::<PyInt>() {
        Value::Integer(object.extract()?)
    } else if let Ok(number) = object.cast::<PyFloat>() {
        Value::Float(number.value())
    } else if let Ok(text) = object.cast::<PyString>() {
        Value::Text(text.to_str()?.into())
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Value::Bytes(bytes.as_bytes().into())
    } else if let Ok(token) = object.cast::<Token>() {
        Value::Array(token.get().words.map(|word| Value::Integer(word.into())).into())
    } else if let Ok(list) = object.cast::<PyList>() {
        Value::Array(list.iter().map(inner).collect::<Result<_>>()?)
    } else if let Ok(tuple) = object.cast::<PyTuple>() {
        Value::Array(tuple.iter().map(inner).collect::<Result<_>>()?)
    } else if let Ok(map) = object.cast::<PyDict>() {
        let entries = map.copy()?.into_iter().map(|(key, value)| Ok((inner(key)?, inner(value)?)));
        Value::Map(entries.collect::<Result<_>>()?)
    } else {
        return Err(PyTypeError::new_err(format!(
            "a request is made of None, bool, int, float, str, bytes, Token, list, tuple and dict, and not of {}",
            object.get_type().fully_qualified_name()?
        ))
        .into());
    })
}

/// An array within a key of a map becomes a tuple, since a list cannot be hashed.
pub(crate) fn decode(py: Python<'_>, value: Value, is_key: bool) -> PyResult<Object> {
    match value {
        Value::Bool(flag) => flag.into_py_any(py),
        Value::Integer(number) => number.into_py_any(py),
        Value::Float(number) => number.into_py_any(py),
        Value::Text(text) => text.into_py_any(py),
        Value::Bytes(bytes) => PyBytes::new(py, &bytes).into_py_any(py),
        Value::Array(items) => {
            let items: Vec<_> =
                items.into_iter().map(|item| decode(py, item, is_key)).collect::<PyResult<_>>()?;
            if is_key { PyTuple::new(py, items)?.into_py_any(py) } else { items.into_py_any(py) }
        }
        Value::Map(entries) => {
            let map = PyDict::new(py);
            for (key, value) in entries {
                map.set_item(decode(py, key, true)?, decode(py, value, false)?)?;
            }
            map.into_py_any(py)
        }
        Value::Tag(_, value) => decode(py, *value, is_key),
        _ => Ok(py.None()),
    }
}
