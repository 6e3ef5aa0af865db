//! `Peer`.

use pyo3::prelude::*;

use crate::dtype::{Dtype, typed};
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::loan::{Loan, drain, with_source};
use crate::message::{Notification, Sender, dtype_of};
use crate::number::element;
use crate::operation::Operation;
use crate::remote::{Remote, RemoteBox};
use crate::token::Token;

/// A rank of the job, or the other side of a connection.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Peer(pub(crate) rma_async::Peer);

#[pymethods]
impl Peer {
    /// Its rank in the world, or the number that its connection was given. Exceptions name it by this.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The endpoint that it is reached through.
    #[getter]
    fn endpoint(&self) -> Endpoint {
        Endpoint::of(self.0.endpoint())
    }

    /// The transport to it, for people to read.
    #[getter]
    fn transport_name(&self) -> Option<String> {
        self.0.transport_name()
    }

    /// Sends all of `source` as one message.
    fn send(&self, tag: u64, source: &Bound<'_, PyAny>) -> Result<Py<Operation>> {
        Loan::with(
            source,
            |loan| typed!(any loan.dtype(), T => Ok(with_source!(loan, T, source => drain(self.0.send(tag, source))))),
        )
    }

    /// Sends a `Token` or one number. An int travels as int64 and a float as float64, unless `dtype` says otherwise.
    #[pyo3(signature = (tag, value, dtype = None))]
    fn send_value(
        &self,
        tag: u64,
        value: &Bound<'_, PyAny>,
        dtype: Option<Dtype>,
    ) -> Result<Operation> {
        if let Ok(token) = value.cast_exact::<Token>() {
            return Ok(Operation::unit(self.0.send_value(tag, token.get().typed::<u8>())));
        }
        let dtype = dtype_of(value, dtype)?;
        typed!(number dtype, T => Ok(Operation::unit(self.0.send_value::<T>(tag, element(value, dtype)?))))
    }

    /// Receives the next message with `tag` into a new `Buf`.
    #[pyo3(signature = (tag, dtype = Dtype::UINT8), text_signature = "($self, tag, dtype='uint8')")]
    fn recv(&self, tag: u64, dtype: Dtype) -> Result<Operation> {
        Sender::Peer(&self.0).recv(tag, dtype)
    }

    /// Receives the next message with `tag` into the start of `into`.
    fn recv_into(&self, tag: u64, into: &Bound<'_, PyAny>) -> Result<Py<Operation>> {
        Sender::Peer(&self.0).recv_into(tag, into)
    }

    /// Receives one number of `dtype`, or a token if `dtype` is the class `Token`.
    fn recv_value(&self, tag: u64, dtype: &Bound<'_, PyAny>) -> Result<Operation> {
        if dtype.is(dtype.py().get_type::<Token>()) {
            return Ok(Operation::map(self.0.recv_value(tag), Token::of::<u8>));
        }
        typed!(number dtype.extract()?, T => Ok(Operation::value(self.0.recv_value::<T>(tag))))
    }

    /// Opens a region of this peer's. `dtype` is that of the memory which it has exposed.
    #[pyo3(signature = (token, dtype = Dtype::UINT8), text_signature = "($self, token, dtype='uint8')")]
    fn attach(&self, token: &Token, dtype: Dtype) -> Result<Operation> {
        let endpoint = self.0.endpoint();
        typed!(any dtype, T => {
            Ok(Operation::map(self.0.attach::<T>(token.typed()), move |remote| Remote::new(remote, dtype, endpoint)))
        })
    }

    /// Allocates `len` zeroed elements at this peer, and waits for room if its heap is full.
    #[pyo3(signature = (len, dtype = Dtype::UINT8), text_signature = "($self, len, dtype='uint8')")]
    fn alloc(&self, len: usize, dtype: Dtype) -> Result<Operation> {
        typed!(any dtype, T => Ok(RemoteBox::after(self.0.alloc::<T>(len), dtype, self.0.endpoint())))
    }

    /// As `alloc`, but raises `Limit` instead of waiting for room.
    #[pyo3(signature = (len, dtype = Dtype::UINT8), text_signature = "($self, len, dtype='uint8')")]
    fn try_alloc(&self, len: usize, dtype: Dtype) -> Result<Operation> {
        typed!(any dtype, T => Ok(RemoteBox::after(self.0.try_alloc::<T>(len), dtype, self.0.endpoint())))
    }

    /// Sends a notification with no data.
    fn notify(&self, tag: u64) -> Operation {
        Operation::unit(self.0.notify(tag))
    }

    /// Waits for a notification with `tag`.
    fn notified(&self, tag: u64) -> Operation {
        Notification::after(self.0.notified(tag))
    }

    /// Waits for `count` notifications with `tag`.
    fn notified_many(&self, tag: u64, count: usize) -> Operation {
        Operation::unit(self.0.notified_many(tag, count))
    }

    /// Forgets the notifications that have come with tags from `start` up to `stop`, and returns their number.
    fn discard_notifications(&self, start: u64, stop: u64) -> u64 {
        self.0.discard_notifications(start..stop)
    }

    /// Waits until the queue to this peer has room.
    fn ready(&self) -> Operation {
        Operation::unit(self.0.ready())
    }

    /// Waits for the earlier operations on this peer, and raises the error of one that nobody has awaited.
    fn flush(&self) -> Operation {
        Operation::unit(self.0.flush())
    }

    /// Lets a connection use RDMA on pools. It then has the key to the whole of each pool that it is given pages of.
    fn trust(&self) {
        self.0.trust();
    }

    /// Sets how many bytes of this side's heap the peer may allocate.
    fn set_quota(&self, bytes: usize) {
        self.0.set_quota(bytes);
    }

    /// Ends a connection in good order.
    fn close(&self) -> Operation {
        Operation::unit(self.0.close())
    }

    /// Waits until the peer has closed. It raises `PeerLost` if the peer is lost instead.
    fn closed(&self) -> Operation {
        Operation::unit(self.0.closed())
    }

    /// Cuts the peer off at once. Everything with it raises `PeerLost`.
    fn disconnect(&self) {
        self.0.disconnect();
    }

    fn __repr__(&self) -> String {
        format!("Peer(rank={})", self.0.rank())
    }
}
