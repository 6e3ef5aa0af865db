//! `rma_async._native`: the classes of the Python package, each a thin wrapper of the Rust type with its name.
//!
//! G1. Nothing that the engine owns or wakes takes the GIL or holds a Python object, except through a [`keeper::Keeper`].
//! G2. No lock of this crate is held while Python code can run. So a thread with the GIL may wait for any of them.
//! G3. A lock that is taken without the GIL is `PerProcess`. A child of `fork`, which had the GIL, finds the others free.

mod address;
mod array;
mod buf;
mod cbor;
mod client;
mod collectives;
mod cycles;
mod dlpack;
mod dtype;
mod endpoint;
mod error;
mod interpreter;
mod keeper;
mod loan;
mod message;
mod number;
mod operation;
mod peer;
mod pool;
mod reduction;
mod region;
mod remote;
mod settings;
mod signal;
mod token;
mod work;
mod world;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

type Object = Py<PyAny>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        address::Address,
        buf::Buf,
        client::{Client, ReplyStream},
        endpoint::{Endpoint, Listener},
        message::{Message, Notification},
        operation::Operation,
        peer::Peer,
        pool::{Pages, Pool},
        region::Region,
        remote::{Remote, RemoteBox},
        signal::Bell,
        token::Token,
        world::World,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::interpreter::Helpers::load(module.py())?;
        crate::cycles::install(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
