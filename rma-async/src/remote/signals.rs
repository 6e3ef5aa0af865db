//! [`Signal`], and the waits for a [`Condition`].

use std::fmt;

use bytemuck::Pod;
use rma_core::amo::{Amo, Code};
use rma_core::error::{Cause, Result, invalid, within};
use rma_core::matching::Pattern;
use rma_core::packet::Action;
use rma_core::transport::Direction;

use super::sources::Borrowed;
use super::{Part, Remote, Selection};
use crate::engine::message::{Seen, WordWait};
use crate::operation::Entry;
use crate::progress::Handle;
use crate::word::{amo, from_bits, to_bits};
use crate::{Operation, Word};

/// An atomic update of a word that tells its owner something: most often, that the data of a
/// [`put_signal`](Remote::put_signal) has landed. The owner [waits](crate::Peer::wait_until) for the word.
///
/// A signal has no future. It costs one message together with its data, and nobody waits for an answer. It keeps its
/// order with this rank's other signals, atomics and accumulates on that word. A flush, a barrier or the end of its epoch waits for it
/// as for an operation whose future was dropped, and a flush reports its error.
///
/// ```
/// use rma_async::window::{NoEpochs, Window};
/// use rma_async::{Condition, Signal};
/// # use rma_async::{Result, World};
/// # async fn rank(world: World) -> Result<()> {
///
/// // Each rank has a flag and then room for three words.
/// let window = Window::<u64, NoEpochs>::allocate(&world, 4).await?;
/// let other = 1 - world.rank();
/// let (ours, theirs) = (window.target(world.rank()).await?, window.target(other).await?);
///
/// theirs.put_signal(1, &[7, 8, 9], Signal::store(&theirs, 0, 1))?;
/// world.peer(other)?.wait_until(&ours, 0, Condition::AtLeast(1)).await?;
/// assert_eq!(ours.get_vec(1, 3).await?, [7, 8, 9]);
/// # world.close().await }
/// # futures::executor::block_on(futures::future::try_join_all(World::local(2)?.into_iter().map(rank)))?;
/// # Ok::<(), rma_async::Error>(())
/// ```
#[must_use = "a signal does nothing until it is sent, or given to a put"]
#[derive(Clone, Copy)]
pub struct Signal<'a, T> {
    word: &'a Remote<T>,
    offset: usize,
    amo: Amo,
}

impl<'a, T: Word> Signal<'a, T> {
    /// Writes `value` to the element of `remote` at `offset`.
    #[inline(always)]
    pub fn store(remote: &'a Remote<T>, offset: usize, value: T) -> Self {
        Self { word: remote, offset, amo: amo::<T>(Code::Swap, to_bits(value), 0) }
    }

    /// Adds `value` to that element, so that one word can count the signals of many ranks.
    #[inline(always)]
    pub fn add(remote: &'a Remote<T>, offset: usize, value: T) -> Self {
        Self { word: remote, offset, amo: amo::<T>(Code::Add, to_bits(value), 0) }
    }

    /// Sends the signal with no data. It does not wait for earlier puts, so await those first.
    ///
    /// # Errors
    ///
    /// If the word is out of bounds, read-only or known to be out of reach, or if the peer's [queue](crate::Peer::ready) is full.
    #[inline(always)]
    pub fn send(self) -> Result<()> {
        if self.word.apply_inline(self.offset, self.amo).is_none() {
            return self.enter();
        }
        self.word.handle().keep_moving(Direction::Write);
        Ok(())
    }

    #[inline(never)]
    fn enter(self) -> Result<()> {
        self.word.count(size_of::<T>());
        self.word.lock_in_order().rma().start_signal(
            None,
            self.word.site(self.offset, 1),
            self.amo,
        )?;
        self.word.handle().keep_moving(Direction::Write);
        Ok(())
    }
}

impl<T: Word> fmt::Debug for Signal<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Signal");
        out.field("remote", self.word).field("offset", &self.offset);
        out.field(self.amo.code.name(), &from_bits::<T>(self.amo.operand)).finish()
    }
}

impl<T: Pod> Remote<T> {
    /// Writes `data` at `offset`, and then applies a `signal` to memory of the same rank. Whoever sees the signal can see the data,
    /// and that of the earlier calls that signalled the same word. It says nothing of any other put.
    /// `data` is used or copied during the call.
    ///
    /// # Errors
    ///
    /// As for [`Signal::send`], for the data too, or if the signal is for another rank. The signal has then not been sent.
    pub fn put_signal<W: Word>(
        &self,
        offset: usize,
        data: &[T],
        signal: Signal<'_, W>,
    ) -> Result<()> {
        self.select_all().put_signal(offset, data, signal)
    }

    /// A [`put_signal`](Self::put_signal) from this rank's own part of a window.
    ///
    /// # Errors
    ///
    /// As for `put_signal`.
    pub fn put_part_signal<W: Word>(
        &self,
        offset: usize,
        part: Part<'_, T>,
        signal: Signal<'_, W>,
    ) -> Result<()> {
        self.select_all().put_part_signal(offset, part, signal)
    }
}

impl<T: Pod> Selection<'_, T> {
    /// As [`Remote::put_signal`].
    ///
    /// # Errors
    ///
    /// As for [`Remote::put_signal`].
    pub fn put_signal<W: Word>(
        self,
        offset: usize,
        data: &[T],
        signal: Signal<'_, W>,
    ) -> Result<()> {
        self.signal_from(offset, Borrowed::Slice(data), signal)
    }

    /// As [`Remote::put_part_signal`].
    ///
    /// # Errors
    ///
    /// As for [`Remote::put_signal`].
    pub fn put_part_signal<W: Word>(
        self,
        offset: usize,
        part: Part<'_, T>,
        signal: Signal<'_, W>,
    ) -> Result<()> {
        self.signal_from(offset, Borrowed::Part(part), signal)
    }

    fn signal_from<W: Word>(
        self,
        offset: usize,
        source: Borrowed<'_, T>,
        signal: Signal<'_, W>,
    ) -> Result<()> {
        let (handle, word, peer) = (self.remote.handle(), signal.word, self.remote.attachment.peer);
        if !word.handle().shares_engine(handle) || word.attachment.peer != peer {
            return Err(invalid(
                "a signal must be for the rank that gets the data, through the same endpoint",
            ));
        } else if !word.is_writable() {
            return Err(Cause::ReadOnly { rank: peer }.into());
        }
        within(word.len, signal.offset, 1)?;
        let Some((checked, stop, packed)) = self.try_from(Action::Put, offset, source) else {
            return signal.send();
        };
        let (site, plan) = Self { near: None, ..self }.aim(Action::Put, offset, checked, stop);
        let put = Some((site, plan, packed?));
        word.lock_in_order().rma().start_signal(put, word.site(signal.offset, 1), signal.amo)?;
        handle.keep_moving(Direction::Write);
        Ok(())
    }
}

/// What a [`wait_until`](crate::Peer::wait_until) waits for: how the word compares with a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition<T> {
    /// `word == value`
    Equal(T),
    /// `word != value`
    NotEqual(T),
    /// `word >= value`
    AtLeast(T),
    /// `word > value`
    Above(T),
    /// `word <= value`
    AtMost(T),
    /// `word < value`
    Below(T),
}

impl<T: Word> Condition<T> {
    /// The value, and a test of the bits of the word and of that value.
    #[inline(always)]
    fn parts(self) -> (T, fn(u64, u64) -> bool) {
        macro_rules! test {
            ($operator:tt) => { |word, value| from_bits::<T>(word) $operator from_bits::<T>(value) };
        }
        match self {
            Self::Equal(value) => (value, test!(==)),
            Self::NotEqual(value) => (value, test!(!=)),
            Self::AtLeast(value) => (value, test!(>=)),
            Self::Above(value) => (value, test!(>)),
            Self::AtMost(value) => (value, test!(<=)),
            Self::Below(value) => (value, test!(<)),
        }
    }
}

impl<T: Word> Remote<T> {
    /// `pattern` names the world and the peer that the wait counts on.
    #[inline(always)]
    pub(crate) fn wait_until(
        &self,
        handle: &std::sync::Arc<Handle>,
        pattern: Pattern,
        offset: usize,
        condition: Condition<T>,
    ) -> Operation<T> {
        if !self.handle().shares_engine(handle) || self.attachment.peer != handle.rank {
            return Operation::refused(invalid(
                "wait_until takes a handle to this rank's own memory, and was given another's",
            ));
        } else if let Err(error) = within(self.len, offset, 1) {
            return Operation::refused(error);
        }
        let (value, test) = condition.parts();
        let load = amo::<T>(Code::Load, to_bits(value), 0);
        if let Some(bits) = self.apply_inline(offset, load).filter(|&bits| test(bits, load.operand))
        {
            return self.ready(Direction::Read, from_bits(bits));
        }
        let (attachment, block) = (self.attachment.clone(), self.block().cloned());
        let wait =
            WordWait { pattern, attachment, block, offset: self.byte_offset(offset), load, test };
        let id = handle.locked(|driver| driver.messages().start_word_wait(wait));
        Operation::waiting(Entry::new(handle, id), |wait| wait.map(|Seen(bits), _| from_bits(bits)))
    }
}
