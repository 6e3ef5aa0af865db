//! What runs before and after every `fork`, and the registry that it works from.
//!
//! H1. Locks are taken in this order: the list of what pauses, each of those from the oldest, the registry.
//! H2. A pause borrows from an `Arc` that is kept until the pause has ended.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::{ManuallyDrop, forget, take};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use crate::{descriptor, mapping, origin};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Parent,
    Child,
}

/// State that threads share, and that a child has to find consistent.
pub trait Pause: Send + Sync {
    /// Keeps other threads out until the result is called, which is once, after the fork. In a child
    /// that must not use the allocator, and neither the result nor `self` is ever dropped.
    fn pause(&self) -> Box<dyn FnMut(Side) + '_>;
}

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) descriptors: BTreeSet<RawFd>,
    /// By address.
    pub(crate) mappings: BTreeMap<usize, mapping::Entry>,
}

static PAUSING: Mutex<Vec<Weak<dyn Pause>>> = Mutex::new(Vec::new());
static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { descriptors: BTreeSet::new(), mappings: BTreeMap::new() });

/// What the thread that forks holds meanwhile.
struct Fork {
    pausing: MutexGuard<'static, Vec<Weak<dyn Pause>>>,
    paused: Vec<Arc<dyn Pause>>,
    resumes: Vec<Box<dyn FnMut(Side)>>,
    registry: MutexGuard<'static, Registry>,
}

thread_local! {
    /// It has no destructor, so that a thread can also fork while it exits.
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

fn lock<T>(mutex: &'static Mutex<T>) -> MutexGuard<'static, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers may run on any thread that forks.
        let error = unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        assert_eq!(error, 0, "out of memory");
    });
}

pub(crate) fn registry() -> MutexGuard<'static, Registry> {
    install();
    lock(&REGISTRY)
}

/// Pauses `state` around every fork for as long as it lives. The caller holds up no other's pause (H1).
pub fn pause_at_fork(state: Weak<dyn Pause>) {
    install();
    let mut pausing = lock(&PAUSING);
    pausing.retain(|other| other.strong_count() > 0);
    pausing.push(state);
}

extern "C" fn prepare() {
    let pausing = lock(&PAUSING);
    let paused: Vec<_> = pausing.iter().filter_map(Weak::upgrade).collect();
    // SAFETY: H2.
    let resumes = paused.iter().map(|state| unsafe { &*Arc::as_ptr(state) }.pause()).collect();
    let mut registry = lock(&REGISTRY);
    // SAFETY: the lock is held until one of the other two handlers has run.
    unsafe { mapping::take_copies(&mut registry.mappings) };
    FORK.set(Some(ManuallyDrop::new(Fork { pausing, paused, resumes, registry })));
}

extern "C" fn in_parent() {
    let Some(mut fork) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    mapping::drop_copies(&mut fork.registry.mappings);
    drop(fork.registry);
    fork.resumes.into_iter().for_each(|mut resume| resume(Side::Parent));
    // The rest may be the last references, whose drops need the locks.
    drop(fork.pausing);
    drop(fork.paused);
}

/// It frees nothing, since not every allocator can be used in a child.
extern "C" fn in_child() {
    let Some(mut fork) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    origin::begin_generation();
    let Registry { descriptors, mappings } = take(&mut *fork.registry);
    // SAFETY: this is the child's handler.
    unsafe {
        mapping::make_all_private(&mappings);
        descriptor::close_all(&descriptors);
    }
    fork.resumes.iter_mut().for_each(|resume| resume(Side::Child));
    forget((descriptors, mappings, fork.resumes, fork.paused));
}
