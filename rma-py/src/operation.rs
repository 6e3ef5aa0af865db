//! `Operation`: a future as a coroutine, which threads can also wait for.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyStopIteration, PyTimeoutError};
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyTypeInfo, PyVisit};
use rma_async::{ErrorKind, Failed};
use rma_core::error::Cause;
use rma_fork::PerProcess;

use crate::cycles::{ExportRef, Holder, collected};
use crate::error::{Error, Result, invalid};
use crate::interpreter::{Helpers, call};
use crate::keeper::{Kept, Sweep, Traverse, sweep};
use crate::signal::{Bell, Signal};
use crate::work::{Cancelled, Job, OnCancel, OnCollect, Work};
use crate::{Object, lock};

/// A thread that waits looks for Ctrl-C this often.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
/// One await in this many yields first, so that a task whose operations are always ready lets others run.
const AWAITS_PER_YIELD: u32 = 128;

thread_local! {
    static AWAITS: Cell<u32> = const { Cell::new(0) };
}

/// Makes the yields of this thread's tasks independent of what it has done so far.
pub(crate) fn restart_yields() {
    AWAITS.set(0);
}

enum State {
    Running(Box<dyn Work>),
    /// A thread is making the result, with the lock released (G2).
    Finishing,
    Ended(Arc<Result<Kept>>),
}

/// What a child of `fork` finds.
impl Default for State {
    fn default() -> Self {
        Self::failed(rma_async::Error::from(Cause::Inherited).into())
    }
}

impl State {
    fn failed(error: Error) -> Self {
        Self::Ended(Arc::new(Err(error)))
    }
}

enum Step {
    Ended,
    /// It wants to be polled again once others have had their turn.
    Again,
    /// It sleeps until the signal's count of wake-ups has passed this.
    Parked(u64),
}

/// An operation that is under way. Await it, `wait` for it, or ask whether it is `done`.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Operation {
    state: PerProcess<Mutex<State>>,
    signal: Arc<Signal>,
    /// `cancel` recalls it, since nothing else cuts a collective short.
    is_collective: AtomicBool,
    /// The collector recalls it, since it may never end.
    is_receive: bool,
    /// It has been cancelled, and its memory is in use until it ends.
    awaits_memory: AtomicBool,
    export: ExportRef,
    _sweep: Sweep,
}

impl Operation {
    pub(crate) fn of(work: Box<dyn Work>) -> Self {
        let state = PerProcess::new(Mutex::new(State::Running(work)));
        let (signal, is_collective, is_receive, awaits_memory, export) = Default::default();
        Self { state, signal, is_collective, is_receive, awaits_memory, export, _sweep: Sweep }
    }

    /// An operation whose result is what `finish` makes of the future's output.
    pub(crate) fn new<F>(
        future: F,
        finish: impl FnOnce(Python<'_>, F::Output) -> Result<Object> + Send + 'static,
    ) -> Self
    where
        F: Future<Output: Send> + Unpin + Send + 'static,
    {
        Self::of(Job::boxed(future, OnCancel::Drop, (), |py, (), output| finish(py, output)))
    }

    /// As `new`, for an operation on the memory of `lender`.
    pub(crate) fn transfer<T: Send + 'static, B: Send + 'static, L: Traverse + Send + 'static>(
        future: rma_async::Operation<T, Failed<B>>,
        lender: L,
        finish: impl FnOnce(Python<'_>, L, Result<T, Failed<B>>) -> Result<Object> + Send + 'static,
    ) -> Self {
        let on_cancel = OnCancel::CutShort {
            cancel: rma_async::Operation::cancel,
            recall: rma_async::Operation::recall,
            is_finished: rma_async::Operation::is_finished,
        };
        Self::of(Job::boxed(future, on_cancel, lender, finish))
    }

    pub(crate) fn into_receive(self) -> Self {
        Self { is_receive: true, ..self }
    }

    pub(crate) fn mark_collective(&self) {
        self.is_collective.store(true, Relaxed);
    }

    /// Replaces the work of an operation that nothing has polled.
    pub(crate) fn set(&self, work: Box<dyn Work>) {
        *lock(self.state.get()) = State::Running(work);
    }

    /// An operation whose result is what `wrap` makes of the future's value.
    pub(crate) fn map<T: Send, U: for<'py> IntoPyObject<'py>>(
        future: impl Future<Output = rma_async::Result<T>> + Unpin + Send + 'static,
        wrap: impl FnOnce(T) -> U + Send + 'static,
    ) -> Self {
        Self::new(future, |py, output| Ok(wrap(output?).into_py_any(py)?))
    }

    pub(crate) fn value<T: Send + for<'py> IntoPyObject<'py> + 'static>(
        future: rma_async::Operation<T>,
    ) -> Self {
        Self::map(future, |value| value)
    }

    pub(crate) fn unit(future: rma_async::Operation<()>) -> Self {
        Self::new(future, |py, output| Ok(output.map(|()| py.None())?))
    }

    /// Polls the future. This needs no GIL.
    fn step(&self) -> Step {
        let mut state = lock(self.state.get());
        let State::Running(work) = &mut *state else {
            return if matches!(*state, State::Finishing) { Step::Again } else { Step::Ended };
        };
        let (seen, waker) = (self.signal.wakes(), Waker::from(self.signal.clone()));
        if work.poll(&mut Context::from_waker(&waker)) {
            Step::Ended
        } else if self.signal.wakes() != seen {
            Step::Again
        } else {
            Step::Parked(seen)
        }
    }

    /// The result, after a step that has ended. `None` while another thread is making it.
    fn outcome(&self, py: Python<'_>) -> Option<Arc<Result<Kept>>> {
        let mut state = lock(self.state.get());
        if let State::Ended(outcome) = &*state {
            return Some(outcome.clone());
        }
        let State::Running(work) = std::mem::replace(&mut *state, State::Finishing) else {
            return None;
        };
        drop(state);
        let outcome = Arc::new(work.finish(py).map(Kept::new));
        *lock(self.state.get()) = State::Ended(outcome.clone());
        self.export.clear();
        self.signal.wake_by_ref();
        sweep(py);
        Some(outcome)
    }

    /// The result, or else how to wait for it.
    fn poll(&self, py: Python<'_>) -> Result<Result<Object>, Step> {
        match self.step() {
            Step::Ended => match &*self.outcome(py).ok_or(Step::Again)? {
                Ok(value) => Ok(Ok(value.get(py))),
                Err(error) => Ok(Err(error.afresh(py))),
            },
            step => Err(step),
        }
    }

    /// Returns once the future has ended, or at `end`.
    fn block(&self, end: Instant) {
        while Instant::now() < end {
            match self.step() {
                Step::Ended => return,
                Step::Again => {}
                Step::Parked(seen) => self.signal.sleep(seen, end),
            }
        }
    }

    fn stop(&self, py: Python<'_>, is_given_up: bool) {
        let mut state = lock(self.state.get());
        let State::Running(work) = &mut *state else { return };
        let cancelled = || Error::from(rma_async::Error::from(Cause::Aborted));
        let next = match work.cancel(is_given_up) {
            Cancelled::Await => None,
            Cancelled::Drop => Some(State::failed(cancelled())),
            Cancelled::AwaitMemory(recall) => {
                self.awaits_memory.store(true, Relaxed);
                let finish = move |_: Python<'_>, (), result: rma_async::Result<()>| {
                    Err(result.map_or_else(Error::from, |()| cancelled()))
                };
                recall.map(|recall| State::Running(Job::boxed(recall, OnCancel::GoOn, (), finish)))
            }
        };
        self.advance(py, state, next);
    }

    /// Goes on to the state `next`, if there is one, and has all who wait look again.
    fn advance(&self, py: Python<'_>, mut state: MutexGuard<'_, State>, next: Option<State>) {
        if matches!(next, Some(State::Ended(_))) {
            self.export.clear();
        }
        let work = next.map(|next| std::mem::replace(&mut *state, next));
        drop(state);
        drop(work);
        self.signal.wake_by_ref();
        sweep(py);
    }

    /// A future of the running loop's, which ends at the first wake-up after those `seen`, with `error` if there is one.
    fn park(
        &self,
        py: Python<'_>,
        seen: Option<u64>,
        error: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Object> {
        let parked = call(py, &Helpers::get(py).park, (Bell::type_object(py), error))?;
        let (bell, key, future): (Bound<'_, Bell>, u64, Object) = parked.extract()?;
        self.signal.ring_after(seen, bell.get(), key);
        Ok(future)
    }
}

impl Holder for Operation {
    fn export(&self) -> &ExportRef {
        &self.export
    }

    fn let_go(&self, py: Python<'_>) {
        if self.is_receive {
            self.stop(py, true);
        }
        let state = lock(self.state.get());
        let State::Running(work) = &*state else { return };
        match work.on_collect() {
            OnCollect::Drop => self.advance(py, state, Some(State::failed(collected("operation")))),
            OnCollect::Keep => {}
            OnCollect::Poll => {
                drop(state);
                self.done(py);
            }
        }
    }
}

/// A task that gives an operation up still hears of Ctrl-C, and that a lost peer may reach the memory.
fn given_up(result: Result<Object>) -> Result<()> {
    match result {
        Err(error @ (Error::Library { kind: ErrorKind::PeerLost, .. } | Error::Python(_))) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

#[pymethods]
impl Operation {
    /// Whether the operation has ended, so that `wait` returns or raises at once. No `flush` reports its error after this has said so.
    fn done(&self, py: Python<'_>) -> bool {
        matches!(self.step(), Step::Ended) && self.outcome(py).is_some()
    }

    /// Blocks until the operation ends, with the GIL released, and returns its result.
    ///
    /// After `timeout` seconds it raises `TimeoutError`, and the operation goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        if timeout.is_some_and(f64::is_nan) {
            return Err(invalid("the timeout is not a number"));
        }
        let deadline = timeout.and_then(|seconds| {
            Instant::now().checked_add(Duration::try_from_secs_f64(seconds.max(0.0)).ok()?)
        });
        loop {
            if let Ok(result) = self.poll(py) {
                return result;
            }
            py.check_signals()?;
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Err(PyTimeoutError::new_err(
                    "the operation has not ended yet, and goes on",
                )
                .into());
            }
            let end =
                deadline.map_or(now + SIGNAL_CHECK, |deadline| deadline.min(now + SIGNAL_CHECK));
            py.detach(|| self.block(end));
        }
    }

    /// Cuts the operation short, unless it has ended. It then raises `Cancelled`.
    ///
    /// A transfer or a collective raises that only once nothing more can touch its memory, so await it before you use that again.
    fn cancel(&self, py: Python<'_>) {
        if !self.done(py) {
            self.stop(py, self.is_collective.load(Relaxed));
        }
    }

    fn __await__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    /// Yields `None` to be resumed soon, or a future of the loop's to sleep on.
    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Object>> {
        let awaits = AWAITS.replace((AWAITS.get() + 1) % AWAITS_PER_YIELD);
        let polled = if awaits + 1 == AWAITS_PER_YIELD { Err(Step::Again) } else { self.poll(py) };
        match polled {
            Ok(result) => match result? {
                value if value.is_none(py) => Ok(None),
                value => Err(PyStopIteration::new_err((value,))),
            },
            Err(Step::Parked(seen)) => self.park(py, Some(seen), None).map(Some),
            Err(_) => Ok(Some(py.None())),
        }
    }

    #[pyo3(signature = (_value, /))]
    fn send(&self, py: Python<'_>, _value: Object) -> PyResult<Object> {
        self.__next__(py)?.ok_or_else(|| PyStopIteration::new_err(()))
    }

    /// The task that awaits this has been cancelled. While the memory is in use, this yields a future that throws `error` again.
    #[pyo3(signature = (error, _value = None, _traceback = None, /))]
    fn throw(
        &self,
        error: Bound<'_, PyAny>,
        _value: Option<Object>,
        _traceback: Option<Object>,
    ) -> PyResult<Object> {
        let py = error.py();
        self.stop(py, true);
        if self.awaits_memory.load(Relaxed) {
            match self.poll(py) {
                Ok(result) => given_up(result)?,
                Err(Step::Parked(seen)) => return self.park(py, Some(seen), Some(error)),
                Err(_) => return self.park(py, None, Some(error)),
            }
        }
        Err(PyErr::from_value(error))
    }

    /// The coroutine that awaits this has been closed. It can await no more, so this blocks while the memory is in use.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.stop(py, true);
        if self.awaits_memory.load(Relaxed) { given_up(self.wait(py, None)) } else { Ok(()) }
    }

    /// It waits for the lock, since the collector must find the same references in each of its passes.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.export.traverse(&visit)?;
        match &*lock(self.state.get()) {
            State::Running(work) => work.traverse(&visit),
            State::Ended(outcome) => outcome.iter().try_for_each(|result| result.traverse(&visit)),
            State::Finishing => Ok(()),
        }
    }

    #[classmethod]
    #[pyo3(signature = (result, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        result: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, result)
    }
}
