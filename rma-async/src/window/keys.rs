//! The locks that a window has prepared, so that taking them again needs no engine.

use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use rma_core::window::{Hold, Nudge, has_keys};

use super::tenure::ending;
use crate::batch::send_held;
use crate::engine::{self, Attachment, Ending, Handle};
use crate::{Operation, Remote};

pub(super) type Hook<T> = OnceLock<Arc<Key<T>>>;

/// A hook for the shared and one for the exclusive lock of each rank, or none at all.
pub(super) struct Keys<T>(Box<[Hook<T>]>);

impl<T> Keys<T> {
    #[inline(always)]
    pub(super) fn none() -> Self {
        Self(Box::new([]))
    }

    pub(super) fn for_world(ranks: usize) -> Self {
        let hooks = if has_keys(ranks) { 2 * ranks } else { 0 };
        Self((0..hooks).map(|_| Hook::new()).collect())
    }

    #[inline(always)]
    pub(super) fn hook(&self, rank: usize, is_exclusive: bool) -> Option<&Hook<T>> {
        self.0.as_chunks::<2>().0.get(rank).map(|pair| &pair[usize::from(is_exclusive)])
    }
}

/// Whoever has taken it has the use of `remote`, until the release. If that leaves a clone or an
/// operation behind, the pass is shut, and the key is of no more use.
pub(super) struct Key<T> {
    /// First, so that the words are free for reuse by the time that the window may part.
    words: engine::Key,
    remote: Remote<T>,
    loan: Loan,
}

/// Tells the engine when the key is gone.
struct Loan {
    handle: Arc<Handle>,
    window: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.handle.lock().forget_key(self.window);
    }
}

impl Loan {
    #[cold]
    fn nudge(&self, nudge: Nudge) {
        self.handle.lock().nudge_for_key(self.window, nudge);
    }
}

impl<T: Pod> Key<T> {
    pub(super) fn new(
        handle: &Arc<Handle>,
        window: u64,
        (words, pass): (engine::Key, Arc<Attachment>),
    ) -> Self {
        let loan = Loan { handle: handle.clone(), window };
        Self { words, remote: Remote::whole(handle.clone(), pass), loan }
    }

    #[inline(always)]
    pub(super) fn remote(&self) -> &Remote<T> {
        &self.remote
    }

    pub(super) fn hold(&self) -> Hold {
        self.words.hold()
    }

    #[inline(always)]
    pub(super) fn take(&self) -> bool {
        let (pass, nudge) = (self.remote.attachment(), |nudge| self.loan.nudge(nudge));
        if pass.is_shut() || self.words.is_recalled() || !self.words.take(nudge) {
            return false;
        }
        // The last holder may have shut it since that look, and did so before it released the words.
        !pass.is_shut() || {
            self.words.release(nudge);
            false
        }
    }

    #[inline(always)]
    pub(super) fn release(&self, how: Ending) -> Operation<()> {
        if how == Ending::Panicked
            || !Attachment::is_untouched(self.remote.attachment())
            || self.words.is_recalled()
        {
            return self.release_by_engine(how).reloaded();
        }
        self.words.release(|nudge| self.loan.nudge(nudge));
        Operation::ready(())
    }

    #[cold]
    fn release_by_engine(&self, how: Ending) -> Operation<()> {
        let (Loan { handle, window }, pass) = (&self.loan, self.remote.attachment());
        send_held(handle, pass.peer..=pass.peer);
        let pass = (!Attachment::is_untouched(pass)).then(|| pass.clone());
        ending(handle, how, |state| state.unlock_for_key(*window, self.hold(), pass, how))
    }
}
