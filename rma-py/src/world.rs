//! `World`.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use rma_async::Simulation;

use crate::Object;
use crate::array::Array;
use crate::buf::Buf;
use crate::dtype::{Dtype, typed};
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::interpreter::call;
use crate::keeper::{Sweep, swept};
use crate::loan::Loan;
use crate::message::{Notification, Sender, dtype_of};
use crate::operation::{Operation, restart_yields};
use crate::peer::Peer;
use crate::reduction::Reducible;
use crate::region::Region;
use crate::settings::{Settings, builder};

/// This rank's part in a job. End with `close`, or the other ranks take this one for lost.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct World {
    world: rma_async::World,
    _sweep: Sweep,
}

type Memory<'a, 'py> = &'a Bound<'py, PyAny>;

/// Lends `source` to `start`, which copies what it needs.
fn copied<T>(source: &Bound<'_, PyAny>, start: impl FnOnce(Array) -> Result<T>) -> Result<T> {
    swept(source.py(), || start(Array::new(source)?))
}

impl World {
    fn of(world: rma_async::World) -> Self {
        Self { world, _sweep: Sweep }
    }

    fn all(worlds: Vec<rma_async::World>) -> Vec<Self> {
        worlds.into_iter().map(Self::of).collect()
    }
}

#[pymethods]
impl World {
    /// Joins the job that a launcher started, once this is awaited. Run alone, this is a world of one.
    #[staticmethod]
    #[pyo3(signature = (**settings))]
    fn init(settings: Option<&Settings>) -> Result<Operation> {
        Ok(Operation::map(Box::pin(builder(settings)?.init()), Self::of))
    }

    /// As `init` under a launcher. Without one, this process runs its own command `ranks` times, and exits with their status.
    #[staticmethod]
    #[pyo3(signature = (ranks, **settings))]
    fn init_or_spawn(ranks: usize, settings: Option<&Settings>) -> Result<Operation> {
        Ok(Operation::map(Box::pin(builder(settings)?.init_or_spawn(ranks)), Self::of))
    }

    /// Makes a world of processes that can already reach each other, and blocks until all have called this.
    ///
    /// `allgather` takes this rank's bytes and returns every rank's in order, as mpi4py's `comm.allgather` does.
    #[staticmethod]
    #[pyo3(signature = (rank, size, allgather, **settings))]
    fn init_with_allgather(
        py: Python<'_>,
        rank: usize,
        size: usize,
        allgather: Object,
        settings: Option<&Settings>,
    ) -> Result<Self> {
        let (builder, mut raised) = (builder(settings)?, None);
        let gather = |py: Python<'_>, ours: &[u8]| -> PyResult<Vec<u8>> {
            let parts: Vec<PyBackedBytes> =
                call(py, &allgather, (PyBytes::new(py, ours),))?.extract()?;
            Ok(parts.iter().flat_map(|part| part.iter().copied()).collect())
        };
        let world = py.detach(|| {
            builder.init_with_allgather(rank, size, |ours, all| {
                match Python::attach(|py| gather(py, ours)) {
                    Ok(parts) if parts.len() == all.len() => {
                        all.copy_from_slice(&parts);
                        Ok(())
                    }
                    Ok(parts) => Err(format!(
                        "it returned {} bytes in all, and not {}",
                        parts.len(),
                        all.len()
                    )
                    .into()),
                    Err(error) => {
                        raised.get_or_insert(error);
                        Err("it raised an exception".into())
                    }
                }
            })
        });
        raised.map_or(Ok(()), Err)?;
        Ok(Self::of(world?))
    }

    /// Every rank of a world within this process, for tests.
    #[staticmethod]
    #[pyo3(signature = (ranks, **settings))]
    fn local(py: Python<'_>, ranks: usize, settings: Option<&Settings>) -> Result<Vec<Self>> {
        let builder = builder(settings)?;
        Ok(Self::all(py.detach(|| builder.local(ranks))?))
    }

    /// Every rank of a world on an unkind simulated network, which `seed` decides.
    ///
    /// `kill` maps a rank to the number of frames and transfers that it posts before it dies.
    #[staticmethod]
    #[pyo3(signature = (ranks, seed, *, kill = None, mapped = false, frames_only = false, **settings))]
    fn simulated(
        ranks: usize,
        seed: u64,
        kill: Option<BTreeMap<usize, u64>>,
        mapped: bool,
        frames_only: bool,
        settings: Option<&Settings>,
    ) -> Result<Vec<Self>> {
        let network = Simulation::new(seed).mapped(mapped).frames_only(frames_only);
        let network = kill
            .into_iter()
            .flatten()
            .fold(network, |network, (rank, posts)| network.kill(rank, posts));
        restart_yields();
        Ok(Self::all(builder(settings)?.simulated(ranks, network)?))
    }

    /// This rank's number, from zero.
    #[getter]
    fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.world.size()
    }

    /// The transports, heap and progress behind this world.
    #[getter]
    fn endpoint(&self) -> Endpoint {
        Endpoint::of(self.world.endpoint().clone())
    }

    /// A handle to `rank`, which may be this one.
    fn peer(&self, rank: usize) -> Result<Peer> {
        Ok(Peer(self.world.peer(rank)?))
    }

    /// As `Endpoint.buf`.
    #[pyo3(signature = (len, dtype = Dtype::UINT8), text_signature = "($self, len, dtype='uint8')")]
    fn buf(&self, py: Python<'_>, len: usize, dtype: Dtype) -> Result<Buf> {
        self.endpoint().buf(py, len, dtype)
    }

    /// As `Endpoint.expose`.
    #[pyo3(signature = (memory, *, writable = true))]
    fn expose(&self, memory: Memory, writable: bool) -> Result<Py<Region>> {
        self.endpoint().expose(memory, writable)
    }

    /// As `Peer.recv`, from any rank.
    #[pyo3(signature = (tag, dtype = Dtype::UINT8), text_signature = "($self, tag, dtype='uint8')")]
    fn recv(&self, tag: u64, dtype: Dtype) -> Result<Operation> {
        Sender::Any(&self.world).recv(tag, dtype)
    }

    /// As `Peer.recv_into`, from any rank.
    fn recv_into(&self, tag: u64, into: Memory) -> Result<Operation> {
        Sender::Any(&self.world).recv_into(tag, into)
    }

    /// As `Peer.notified`, from any rank.
    fn notified(&self, tag: u64) -> Operation {
        Notification::after(self.world.notified(tag))
    }

    /// As `Peer.notified_many`, from any ranks.
    fn notified_many(&self, tag: u64, count: usize) -> Operation {
        Operation::unit(self.world.notified_many(tag, count))
    }

    /// As `Peer.discard_notifications`, from any rank.
    fn discard_notifications(&self, start: u64, stop: u64) -> u64 {
        self.world.discard_notifications(start..stop)
    }

    /// Waits until every rank has called this.
    fn barrier(&self) -> Operation {
        Operation::unit(self.world.barrier())
    }

    /// Copies `root`'s `buffer` to every other rank's. The result is `buffer`.
    fn broadcast(&self, root: usize, buffer: Memory) -> Result<Operation> {
        let world = &self.world;
        Loan::with(
            buffer,
            |loan| typed!(any loan.dtype(), T => loan.fill::<T>(world.endpoint(), |pages| world.broadcast(root, pages))),
        )
    }

    /// Combines every rank's `buffer` element by element, in place. The result is `buffer`.
    #[pyo3(signature = (buffer, how = "sum"))]
    fn allreduce(&self, buffer: Memory, how: &str) -> Result<Operation> {
        let world = &self.world;
        Loan::with(buffer, |loan| {
            typed!(word loan.dtype(), T => {
                let how = T::reduction(how)?;
                loan.fill(world.endpoint(), |pages| world.allreduce(pages, how))
            })
        })
    }

    /// Combines one number from every rank.
    #[pyo3(signature = (value, how = "sum", dtype = None))]
    fn allreduce_value(&self, value: Memory, how: &str, dtype: Option<Dtype>) -> Result<Operation> {
        typed!(word dtype_of(value, dtype)?, T => {
            Ok(Operation::value(self.world.allreduce_value(value.extract::<T>()?, T::reduction(how)?)))
        })
    }

    /// Combines every rank's array. The result is a new `Buf` at `root`, and `None` elsewhere.
    #[pyo3(signature = (root, source, how = "sum"))]
    fn reduce(&self, root: usize, source: Memory, how: &str) -> Result<Operation> {
        copied(source, |array| {
            let dtype = array.dtype();
            typed!(word dtype, T => {
                let reduce = self.world.reduce(root, array.typed::<T>()?.as_ref(), T::reduction(how)?);
                Ok(Operation::map(reduce, move |buf| buf.map(|buf| Buf::new(buf, dtype))))
            })
        })
    }

    /// The result is a new `Buf` with every rank's array, in the order of the ranks.
    fn allgather(&self, source: Memory) -> Result<Operation> {
        copied(source, |array| {
            let dtype = array.dtype();
            typed!(any dtype, T => {
                let gather = self.world.allgather(array.typed::<T>()?.as_ref());
                Ok(Operation::map(gather, move |buf| Buf::new(buf, dtype)))
            })
        })
    }

    /// As `allgather` at `root`. The result is `None` elsewhere.
    fn gather(&self, root: usize, source: Memory) -> Result<Operation> {
        copied(source, |array| {
            let dtype = array.dtype();
            typed!(any dtype, T => {
                let gather = self.world.gather(root, array.typed::<T>()?.as_ref());
                Ok(Operation::map(gather, move |buf| buf.map(|buf| Buf::new(buf, dtype))))
            })
        })
    }

    /// Fills each rank's `into` with its block of `root`'s `source`, which the others give as `None`. The result is `into`.
    fn scatter(&self, root: usize, source: Option<Memory>, into: Memory) -> Result<Operation> {
        let world = &self.world;
        Loan::with(into, |loan| {
            let source = source.map(Array::new).transpose()?;
            source.iter().try_for_each(|source| source.dtype().require(loan.dtype()))?;
            typed!(any loan.dtype(), T => {
                let source = source.map(Array::typed::<T>).transpose()?;
                let blocks = source.as_ref().map_or(&[][..], AsRef::as_ref);
                loan.fill(world.endpoint(), |pages| world.scatter(root, blocks, pages))
            })
        })
    }

    /// Sends block `r` of `buffer` to rank `r`, and replaces it with that rank's block for this one. The result is `buffer`.
    fn alltoall(&self, buffer: Memory) -> Result<Operation> {
        let world = &self.world;
        Loan::with(
            buffer,
            |loan| typed!(any loan.dtype(), T => loan.fill::<T>(world.endpoint(), |pages| world.alltoall(pages))),
        )
    }

    /// The result is a world of the ranks that give the same `colour`, in the order of their `key`.
    #[pyo3(signature = (colour, key = 0))]
    fn split(&self, colour: usize, key: usize) -> Operation {
        Operation::map(self.world.split(colour, key), Self::of)
    }

    /// Waits for this rank's earlier puts, gets and atomics, and raises the error of one that nobody has awaited.
    fn flush(&self) -> Operation {
        Operation::unit(self.world.flush())
    }

    /// Ends this rank's part in the job. Every rank calls it.
    fn close(&self) -> Operation {
        Operation::unit(self.world.clone().close())
    }

    /// Drops out of the job at once, as a rank does that dies.
    fn abort(&self) {
        self.world.clone().abort();
    }

    fn __repr__(&self) -> String {
        format!("World(rank={}, size={})", self.rank(), self.size())
    }
}
