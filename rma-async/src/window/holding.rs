//! What a [`Lock`](super::Lock) holds. It is behind a pointer, since a guard is copied through a future,
//! and a wide copy of fields that have just been stored stalls the processor.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::window::Hold;

use super::keys::Key;
use super::tenure::ending;
use crate::batch::send_held;
use crate::engine::{Attachment, Begun, Ending, Grant, Handle};
use crate::{Operation, Remote};

pub(super) enum Holding<T> {
    Key(Arc<Key<T>>),
    /// Only a spare is empty.
    Grant(Box<Option<Granted<T>>>),
}

/// A lock that the engine has given.
pub(super) struct Granted<T> {
    remote: Remote<T>,
    window: u64,
    hold: Hold,
}

thread_local! {
    /// The box of the last grant, so that the next allocates nothing.
    static SPARE: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

impl<T: Pod> Holding<T> {
    pub(super) fn granted(
        handle: &Arc<Handle>,
        window: u64,
        hold: Hold,
        pass: Arc<Attachment>,
    ) -> Self {
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        let mut place: Box<Option<_>> = spare.and_then(|it| it.downcast().ok()).unwrap_or_default();
        *place = Some(Granted { remote: Remote::whole(handle.clone(), pass), window, hold });
        Self::Grant(place)
    }

    #[inline(always)]
    pub(super) fn remote(&self) -> &Remote<T> {
        match self {
            Self::Key(key) => key.remote(),
            Self::Grant(place) => &Granted::within(place).remote,
        }
    }

    pub(super) fn hold(&self) -> Hold {
        match self {
            Self::Key(key) => key.hold(),
            Self::Grant(place) => Granted::within(place).hold,
        }
    }

    #[inline(always)]
    pub(super) fn release(self, how: Ending) -> Operation<()> {
        match self {
            Self::Key(key) => key.release(how),
            Self::Grant(place) => Granted::release(place, how).reloaded(),
        }
    }
}

impl<T: Pod> Granted<T> {
    #[inline(always)]
    fn within(place: &Option<Self>) -> &Self {
        place.as_ref().expect("it is no spare")
    }

    #[inline(never)]
    fn release(mut place: Box<Option<Self>>, how: Ending) -> Operation<()> {
        let Self { remote, window, hold } = place.take().expect("it is no spare");
        // A thread that is exiting keeps none.
        _ = SPARE.try_with(|spare| spare.set(Some(place)));
        let (handle, pass) = remote.into_parts();
        send_held(&handle, pass.peer..=pass.peer);
        ending(&handle, how, |state| {
            let pass = match how {
                Ending::Panicked => Some(pass),
                _ => state.unlock_at_once(window, hold, pass),
            };
            if pass.is_none() {
                Begun::Done(Ok(()))
            } else {
                state.unlock(Grant { window, hold, pass }, how)
            }
        })
    }
}
