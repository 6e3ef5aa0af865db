//! Reads the tensor in a DLPack capsule, of version 1 or from before there were versions.
#![allow(unsafe_code)]

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::Extent;
use crate::dtype::Dtype;
use crate::error::{Result, invalid};

/// `kDLCPU`, and memory of the host that CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null for rows that follow each other.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager_and_deleter: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// The capsule is left unconsumed, so it frees the tensor when it is itself freed.
pub(crate) fn read(capsule: &Bound<'_, PyAny>) -> Result<Extent> {
    let capsule = capsule.cast::<PyCapsule>().map_err(PyErr::from)?;
    let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            // SAFETY: every version starts with its number.
            let [major, _] = unsafe { pointer.cast::<[u32; 2]>().read() };
            if major != 1 {
                return Err(invalid(format!("the array has DLPack {major}, and only 1 is known")));
            }
            // SAFETY: this is the layout of version 1, and the capsule keeps it alive.
            let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
            (&versioned.tensor, versioned.flags)
        }
        // SAFETY: a `DLManagedTensor` starts with its tensor, and the capsule keeps it alive.
        Err(_) => (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref() }, 0),
    };
    let Tensor { code, bits, lanes, .. } = *tensor;
    if !HOST_DEVICES.contains(&tensor.device[0]) {
        return Err(invalid("the array lives on a GPU; move it to the CPU"));
    }
    let dtype = Dtype::of_code(code, usize::from(bits / 8)).filter(|_| lanes == 1 && bits % 8 == 0);
    let dtype = dtype
        .ok_or_else(|| Dtype::unknown(format!("with DLPack's code {code} and {bits} bits")))?;
    let (mut len, mut is_contiguous) = (1usize, true);
    for axis in (0..tensor.dimensions.max(0) as usize).rev() {
        // SAFETY: the shape has an entry for each dimension, and so have the strides if there are any.
        let (extent, stride) = unsafe {
            (
                *tensor.shape.add(axis),
                (!tensor.strides.is_null()).then(|| *tensor.strides.add(axis)),
            )
        };
        is_contiguous &= extent == 1 || stride.is_none_or(|stride| stride as usize == len);
        len = len.saturating_mul(extent as usize);
    }
    Ok(Extent {
        start: tensor.data.wrapping_add(tensor.byte_offset as usize),
        len,
        dtype,
        is_contiguous: is_contiguous || len == 0,
        is_writable: flags & (READ_ONLY | IS_COPIED) == 0,
    })
}
