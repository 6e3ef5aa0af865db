//! `World`.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use rma_async::Simulation;

use crate::Object;
use crate::buf::Buf;
use crate::collectives::Collectives;
use crate::dtype::Dtype;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::interpreter::call;
use crate::keeper::Sweep;
use crate::message::{Notification, Sender};
use crate::number::{element, index};
use crate::operation::{Operation, restart_yields};
use crate::peer::Peer;
use crate::region::Region;
use crate::settings::{Settings, builder};

/// This rank's part in a job. End with `close`, or the other ranks take this one for lost.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct World {
    world: rma_async::World,
    _sweep: Sweep,
}

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// The name of a reduction.
fn name<'a>(how: Option<Any<'a, '_>>) -> PyResult<&'a str> {
    how.map_or(Ok("sum"), |how| how.extract())
}

impl World {
    fn of(world: rma_async::World) -> Self {
        Self { world, _sweep: Sweep }
    }

    /// Starts a collective. If this rank's arguments are refused, it still takes its turn, and so fails the other ranks too.
    fn collective(
        &self,
        py: Python<'_>,
        start: impl FnOnce(Collectives) -> Result<Py<Operation>>,
    ) -> PyResult<Py<Operation>> {
        let refuse = |error: Error| {
            let (error, no_root) = (error.afresh(py), usize::MAX);
            Py::new(py, Operation::new(self.world.broadcast_value(no_root, 0u8), |_, _| Err(error)))
        };
        start(Collectives(&self.world))
            .inspect(|started| started.get().mark_collective())
            .or_else(refuse)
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
    fn peer(&self, #[pyo3(from_py_with = index)] rank: usize) -> Result<Peer> {
        Ok(Peer(self.world.peer(rank)?))
    }

    /// As `Endpoint.buf`.
    #[pyo3(signature = (len, dtype = Dtype::UINT8), text_signature = "($self, len, dtype='uint8')")]
    fn buf(&self, py: Python<'_>, len: usize, dtype: Dtype) -> Result<Buf> {
        self.endpoint().buf(py, len, dtype)
    }

    /// As `Endpoint.expose`.
    #[pyo3(signature = (memory, *, writable = true))]
    fn expose(&self, memory: Any, writable: bool) -> Result<Py<Region>> {
        self.endpoint().expose(memory, writable)
    }

    /// As `Peer.recv`, from any rank.
    #[pyo3(signature = (tag, dtype = Dtype::UINT8), text_signature = "($self, tag, dtype='uint8')")]
    fn recv(&self, tag: u64, dtype: Dtype) -> Result<Operation> {
        Sender::Any(&self.world).recv(tag, dtype)
    }

    /// As `Peer.recv_into`, from any rank.
    fn recv_into(&self, tag: u64, into: Any) -> Result<Py<Operation>> {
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
    fn broadcast(&self, root: Any, buffer: Any) -> PyResult<Py<Operation>> {
        self.collective(root.py(), |all| all.broadcast(index(root)?, buffer))
    }

    /// Combines every rank's `buffer` element by element, in place. `how` is `"sum"` by default. The result is `buffer`.
    #[pyo3(signature = (buffer, how = None))]
    fn allreduce(&self, buffer: Any, how: Option<Any>) -> PyResult<Py<Operation>> {
        self.collective(buffer.py(), |all| all.allreduce(buffer, name(how)?))
    }

    /// Combines one number from every rank.
    #[pyo3(signature = (value, how = None, dtype = None))]
    fn allreduce_value(
        &self,
        value: Any,
        how: Option<Any>,
        dtype: Option<Any>,
    ) -> PyResult<Py<Operation>> {
        self.collective(value.py(), |all| {
            all.allreduce_value(value, name(how)?, dtype.map(|dtype| dtype.extract()).transpose()?)
        })
    }

    /// Combines every rank's array. The result is a new `Buf` at `root`, and `None` elsewhere.
    #[pyo3(signature = (root, source, how = None))]
    fn reduce(&self, root: Any, source: Any, how: Option<Any>) -> PyResult<Py<Operation>> {
        self.collective(root.py(), |all| all.reduce(index(root)?, source, name(how)?))
    }

    /// The result is a new `Buf` with every rank's array, in the order of the ranks.
    fn allgather(&self, source: Any) -> PyResult<Py<Operation>> {
        self.collective(source.py(), |all| all.allgather(source))
    }

    /// As `allgather` at `root`. The result is `None` elsewhere.
    fn gather(&self, root: Any, source: Any) -> PyResult<Py<Operation>> {
        self.collective(root.py(), |all| all.gather(index(root)?, source))
    }

    /// Fills each rank's `into` with its block of `root`'s `source`, which the others give as `None`. The result is `into`.
    fn scatter(&self, root: Any, source: Option<Any>, into: Any) -> PyResult<Py<Operation>> {
        self.collective(root.py(), |all| all.scatter(index(root)?, source, into))
    }

    /// Sends block `r` of `buffer` to rank `r`, and replaces it with that rank's block for this one. The result is `buffer`.
    fn alltoall(&self, buffer: Any) -> PyResult<Py<Operation>> {
        self.collective(buffer.py(), |all| all.alltoall(buffer))
    }

    /// The result is a world of the ranks that give the same `colour`, in the order of their `key`, or else of their ranks.
    #[pyo3(signature = (colour, key = None))]
    fn split(&self, colour: Any, key: Option<Any>) -> PyResult<Py<Operation>> {
        self.collective(colour.py(), |_| {
            let number = |number| element(number, Dtype::UINT64);
            let split = self.world.split(number(colour)?, key.map_or(Ok(0), number)?);
            Ok(Py::new(colour.py(), Operation::map(split, Self::of))?)
        })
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
