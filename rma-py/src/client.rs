//! `Client` and `ReplyStream`, for services that are written in Rust.

use std::sync::Arc;

use cbor4ii::core::Value;
use futures::StreamExt;
use futures::lock::Mutex;
use pyo3::exceptions::PyStopAsyncIteration;
use pyo3::prelude::*;
use rma_async::service;

use crate::cbor::{decode, encode};
use crate::error::Result;
use crate::operation::Operation;
use crate::peer::Peer;
use crate::settings::seconds;

/// Calls the service at `peer`. Each call raises `TimedOut` after `timeout` seconds.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Client(service::Client<Value, Value>);

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (peer, timeout = None))]
    fn new(peer: &Peer, timeout: Option<f64>) -> Result<Self> {
        let client = service::Client::new(peer.0.clone());
        Ok(Self(match timeout {
            Some(timeout) => client.with_timeout(seconds("the timeout", timeout)?),
            None => client,
        }))
    }

    /// The other side of the connection.
    #[getter]
    fn peer(&self) -> Peer {
        Peer(self.0.peer().clone())
    }

    /// Sends `request`. The result is the reply.
    fn call(&self, request: &Bound<'_, PyAny>) -> Result<Operation> {
        Ok(Operation::new(self.0.call(&encode(request, 0)?), |py, reply| {
            Ok(decode(py, reply?, false)?)
        }))
    }

    /// Sends a request that has many replies.
    fn stream(&self, request: &Bound<'_, PyAny>) -> Result<ReplyStream> {
        Ok(ReplyStream(Arc::new(Mutex::new(self.0.stream(&encode(request, 0)?)))))
    }
}

/// The replies to one request, for `async for`. The call is cancelled when this is collected.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct ReplyStream(Arc<Mutex<service::ReplyStream<Value>>>);

#[pymethods]
impl ReplyStream {
    fn __aiter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __anext__(&self) -> Operation {
        let stream = self.0.clone();
        Operation::new(Box::pin(async move { stream.lock().await.next().await }), |py, reply| {
            let reply = reply.ok_or_else(|| PyStopAsyncIteration::new_err(()))?;
            Ok(decode(py, reply?, false)?)
        })
    }
}
