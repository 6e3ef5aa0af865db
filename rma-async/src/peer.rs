//! [`Peer`].

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Error, Violation};
use rma_core::matching::{Pattern, Tag};
use rma_core::transport::Direction;

use crate::finish::{self};
use crate::memory::{Account, Fill, from_raw, into_raw};
use crate::operation::Entry;
use crate::progress::Handle;
use crate::{
    AllocStats, Batch, Buf, ByteCounts, CallCounts, Condition, Destination, Endpoint, Failed,
    Message, Notification, Notifications, Operation, PeerAddress, PipeReader, PipeWriter, Remote,
    RemoteBox, Result, Source, Token, Transfer, Word, message, notification,
};

/// A rank of a [`World`](crate::World), which may be this one, or the other end of a connection from
/// [`Endpoint::connect`] or [`Listener::accept`](crate::Listener::accept).
///
/// It is cheap to clone. A rank of a world is connected on first use. If the peer dies or is
/// disconnected, everything that waits on it fails with an error that names it.
///
/// A connection [closes](Self::close) by itself when its `Peer`, and every handle and future that came
/// from that, have been dropped. If nothing then moves for the [peer timeout](crate::Builder::peer_timeout),
/// the peer is disconnected. If a panic drops the last of them, it is disconnected at once.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let (world, consumer, producer) = (&worlds[0], worlds[0].peer(1)?, worlds[1].peer(0)?);
/// let send = consumer.send(7, world.buf_from(&[1.0f32, 2.0])?); // it may wait for its receive
///
/// // At the consumer:
/// let message = producer.recv::<f32>(7).await?;
/// assert_eq!((message.source(), &message[..]), (0, &[1.0, 2.0][..]));
///
/// // At the producer:
/// let buffer = send.await?; // ours again
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Peer {
    pub(crate) handle: Arc<Handle>,
    pub(crate) rank: Rank,
}

impl Peer {
    pub(crate) fn of_connection(handle: Arc<Handle>) -> Self {
        Self { rank: handle.connection.expect("it is a connection's"), handle }
    }

    pub(crate) fn is_connection(&self) -> bool {
        self.handle.connection.is_some()
    }

    /// Whether messages can still be sent, as far as this side knows.
    pub(crate) fn is_open(&self) -> bool {
        self.handle.lock().base.reach(self.rank).is_ok_and(|link| link.check_listening().is_ok())
    }

    /// Gives up a peer that has done what no correct one does.
    pub(crate) fn expel(&self, violation: Violation) -> Error {
        self.handle.lock().base.expel(self.rank, violation);
        violation.by(self.rank)
    }

    /// The endpoint on this side.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { handle: self.handle.job().clone() }
    }

    /// Its rank in the world that this handle came from.
    ///
    /// A connection has a rank above those of the job, which no other has while a handle to it lives.
    /// Each side numbers the other by itself.
    pub fn rank(&self) -> usize {
        self.handle.place_of(self.rank)
    }

    /// Its rank in the whole job, by which errors name it. The two differ in a world that was
    /// [split off](crate::World::split).
    pub fn rank_in_job(&self) -> usize {
        self.rank as usize
    }

    /// The transport to it, which starts with `shm`, `tcp`, `fabric`, `sim`, or `self` for this rank. It is
    /// `tcp:tls` if the traffic is encrypted. What else follows is for people to read.
    ///
    /// This does not connect. It is `None` until something has passed between the two, and again once
    /// the peer has closed or is lost.
    pub fn transport_name(&self) -> Option<String> {
        self.handle.lock().base.transport_to(self.rank).map(|via| via.name_for(self.rank).into())
    }

    /// This side's network interfaces or RDMA devices for the peer's transport, such as `mlx5_0`. Messages go over the first.
    ///
    /// It is empty on shared memory, whenever [`transport_name`](Self::transport_name) is `None`, and for a connection
    /// over TCP unless [`Builder::interface`](crate::Builder::interface) is set.
    pub fn interfaces(&self) -> Vec<String> {
        self.handle
            .lock()
            .base
            .transport_to(self.rank)
            .map(|via| via.interfaces())
            .unwrap_or_default()
    }

    /// Who is at the other end of a connection. `None` for a rank of the job.
    pub fn address(&self) -> Option<PeerAddress> {
        self.handle.lock().base.links.connection(self.rank)?.address
    }

    /// The bytes that have passed a connection so far. `None` for a rank of the job, which may reach our memory unseen.
    pub fn bytes(&self) -> Option<ByteCounts> {
        let base = &mut self.handle.lock().base;
        self.handle.connection.map(|peer| base.read_counts(base.id(peer)).counts.bytes)
    }

    /// The calls to and from this peer so far, in all worlds.
    pub fn calls(&self) -> CallCounts {
        self.handle
            .lock()
            .base
            .links
            .get(self.rank)
            .map(|link| link.counts.calls)
            .unwrap_or_default()
    }

    #[inline(always)]
    fn pattern(&self, tag: u64) -> Pattern {
        Pattern::new(self.handle.tag(tag), Some(self.rank))
    }

    /// Sends all of `buffer`. Messages from one sender with one tag keep their order.
    ///
    /// A small message is copied out, and resolves without waiting for a receive. A large one is
    /// read straight from `buffer` by the receiver, and resolves when that is done; so do small
    /// ones once the receiver holds many that it has not received. Do not count on a send resolving
    /// before its receive starts. One that is still waiting fails when the receiver closes.
    ///
    /// # Cancel safety
    ///
    /// The message is still sent.
    #[inline]
    pub fn send<B: Source>(&self, tag: u64, buffer: B) -> Transfer<B> {
        let (element, raw) = (Element::of::<B::Element>(), into_raw(buffer));
        let tag = self.handle.tag(tag);
        let mut driver = self.handle.lock();
        let is_sent =
            raw.is_contiguous() && driver.messages().try_send(self.rank, tag, element, raw.bytes());
        self.handle.count(self.rank, 1, raw.len());
        if is_sent {
            driver.unlock();
            return Operation::ready(from_raw(raw));
        }
        Operation::waiting(
            Entry::new(
                &self.handle,
                driver.messages().start_send(self.rank, tag, element, Some(raw), None),
            ),
            finish::buffer,
        )
    }

    /// As [`send`](Self::send), for a copy of `data` that is made during the call.
    ///
    /// # Cancel safety
    ///
    /// The message is still sent.
    #[inline]
    pub fn send_slice<T: Pod>(&self, tag: u64, data: &[T]) -> Operation<()> {
        self.send_copy(self.handle.tag(tag), Element::of::<T>(), bytemuck::cast_slice(data), None)
    }

    /// A copy that has to wait in the heap counts against `account`.
    #[inline]
    pub(crate) fn send_copy(
        &self,
        tag: Tag,
        element: Element,
        bytes: &[u8],
        account: Option<&Account>,
    ) -> Operation<()> {
        self.handle.count(self.rank, 1, bytes.len());
        if self.handle.lock().messages().try_send(self.rank, tag, element, bytes) {
            return Operation::ready(());
        }
        let copy = self.handle.heap.copy_as(bytes, Fill::for_message(tag, bytes.len()));
        copy.iter().zip(account).for_each(|(copy, account)| copy.charge(account));
        let failed = copy.as_ref().err().cloned();
        Operation::start(
            &self.handle,
            |driver| driver.messages().start_send(self.rank, tag, element, copy.ok(), failed),
            finish::done,
        )
    }

    /// As [`send`](Self::send), for a message of one element.
    ///
    /// # Cancel safety
    ///
    /// The message is still sent.
    #[inline]
    pub fn send_value<T: Pod>(&self, tag: u64, value: T) -> Operation<()> {
        self.send_slice(tag, &[value])
    }

    /// Receives the next message with `tag`, of any length, into a new buffer.
    ///
    /// If its elements are not `T`s, this fails and the message stays queued.
    ///
    /// # Cancel safety
    ///
    /// The message is taken only as the future returns it. Otherwise the next receive gets it, and those
    /// that have later messages and have not returned them move up.
    pub fn recv<T: Pod>(&self, tag: u64) -> Operation<Message<Buf<T>>> {
        message::recv(&self.handle, self.pattern(tag))
    }

    /// As [`recv`](Self::recv), into the start of `buffer`. If the message is longer than that,
    /// this fails and the message stays queued. The rest of the buffer is left as it was.
    ///
    /// While an earlier receive has yet to return a message of another length or type with the same sender
    /// and tag, this costs one more copy of the message's length, in case that receive is cancelled.
    ///
    /// # Cancel safety
    ///
    /// As for [`recv`](Self::recv). The buffer is freed. If it is [`Pages`](crate::Pages) and has matched a message, the next receive reads that
    /// message afresh, or from a copy in the heap if all of it had come. [`Operation::cancel`] avoids both.
    #[inline]
    pub fn recv_into<B: Destination>(
        &self,
        tag: u64,
        buffer: B,
    ) -> Operation<Message<B>, Failed<B>> {
        message::recv_into(&self.handle, self.pattern(tag), buffer)
    }

    /// As [`recv`](Self::recv), for a message of exactly one element.
    ///
    /// # Cancel safety
    ///
    /// As for [`recv`](Self::recv).
    pub fn recv_value<T: Pod>(&self, tag: u64) -> Operation<T> {
        message::recv_value(&self.handle, self.pattern(tag))
    }

    /// Sends a notification with `tag` and no data. Resolves once it is on its way. It does not wait for earlier puts,
    /// so await those first, or use [`put_notify`](Remote::put_notify).
    ///
    /// # Cancel safety
    ///
    /// The notification goes all the same.
    pub fn notify(&self, tag: u64) -> Operation<()> {
        let tag = self.handle.tag(tag);
        self.handle.count(self.rank, 1, 0);
        if self.handle.locked(|driver| driver.rma().try_notify(self.rank, tag)) {
            self.handle.keep_moving(Direction::Write);
            return Operation::ready(());
        }
        Operation::waiting(notification::enter(&self.handle, self.rank, None, tag), finish::done)
    }

    /// Waits until the element of `ours` at `offset` meets `condition`, and gives the value that met it. `ours` is a handle
    /// to this rank's own memory: a [`Region`](crate::Region), or its own target in a window.
    ///
    /// The wait spins briefly, and then sleeps. Any rank's [`Signal`](crate::Signal), atomic or accumulate wakes it at once.
    /// A plain put may go unseen for as long again as the wait has lasted, up to a second, and may be seen half written.
    /// A value that is replaced at once may be missed, so wait for a counter to be [`AtLeast`](Condition::AtLeast) a value.
    /// Every atomic on the word's region wakes a sleeping wait, so keep flags apart from busy counters.
    ///
    /// It counts on this peer: it fails if the peer is lost or closes before the condition is met. It also fails if the region is
    /// revoked, or its epoch ends.
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    #[inline]
    pub fn wait_until<T: Word>(
        &self,
        ours: &Remote<T>,
        offset: usize,
        condition: Condition<T>,
    ) -> Operation<T> {
        ours.wait_until(&self.handle, self.pattern(0), offset, condition)
    }

    /// Waits for one notification with `tag`. Those that came earlier count. Notifications and
    /// messages have separate tags.
    ///
    /// # Cancel safety
    ///
    /// The notification is taken only as the future returns it.
    #[inline]
    pub fn notified(&self, tag: u64) -> Operation<Notification> {
        notification::one(&self.handle, self.pattern(tag))
    }

    /// Waits for `count` notifications with `tag`.
    ///
    /// # Cancel safety
    ///
    /// They are taken all at once as the future returns, or not at all.
    pub fn notified_many(&self, tag: u64, count: usize) -> Operation<()> {
        notification::many(&self.handle, self.pattern(tag), count)
    }

    /// The notifications with `tag`, as a stream.
    ///
    /// # Cancel safety
    ///
    /// A notification is taken only as it is yielded.
    pub fn notifications(&self, tag: u64) -> Notifications {
        Notifications::new(&self.handle, self.pattern(tag))
    }

    /// Drops the notifications with these `tags` that have come and that nothing has awaited, and tells how
    /// many they were. Call it now and then if tags are abandoned, as those of aborted requests are.
    ///
    /// This rank keeps 65,536 such tags for each sender. Those of further notifications wait at the sender
    /// until they are awaited or there is room, and then a later call can drop them too.
    pub fn discard_notifications(&self, tags: impl RangeBounds<u64>) -> u64 {
        notification::discard(&self.handle, Some(self.rank), tags)
    }

    /// Reaches the region of this peer that `token` names. It costs a round trip the first time,
    /// unless the owner [granted](crate::Region::grant) it.
    ///
    /// Fails if the region is revoked or is not this peer's, or if its elements are not `T`s.
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub fn attach<T: Pod>(&self, token: Token<T>) -> Operation<Remote<T>> {
        let ((incarnation, region), element) = (token.parts(), Element::of::<T>());

        Operation::start(
            &self.handle,
            |driver| driver.regions().start_attach(self.rank, incarnation, region, element),
            |wait| wait.map(|attachment, handle| Remote::whole(handle.clone(), attachment)),
        )
    }

    /// Allocates `len` zeroed elements in this peer's memory. Its program takes no part.
    ///
    /// Memory is leased in chunks that grow to a megabyte, each in one round trip, and divided here by the chosen
    /// [`Fit`](crate::Fit). If the peer's heap is full, or this rank is at its quota there, this **waits
    /// for room**, behind earlier calls that do. It fails at once if it would not fit even in an empty heap.
    /// A peer that is closing still lends what it has room for, but a wait for room there fails.
    ///
    /// # Cancel safety
    ///
    /// It stops waiting, or the memory is freed.
    pub fn alloc<T: Pod>(&self, len: usize) -> Operation<RemoteBox<T>> {
        RemoteBox::alloc(&self.handle, self.rank, len, true)
    }

    /// As [`alloc`](Self::alloc), but fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) where that
    /// would wait for room. It may still take a round trip.
    ///
    /// # Cancel safety
    ///
    /// The memory is freed.
    pub fn try_alloc<T: Pod>(&self, len: usize) -> Operation<RemoteBox<T>> {
        RemoteBox::alloc(&self.handle, self.rank, len, false)
    }

    /// What this rank has allocated at the peer, and the peer here.
    pub fn alloc_stats(&self) -> AllocStats {
        self.handle.lock().alloc().stats(self.rank)
    }

    /// Sets the most of this rank's heap that the peer may hold, in place of
    /// [the default](crate::Builder::peer_quota). What it holds already is not taken from it.
    pub fn set_quota(&self, bytes: usize) {
        self.handle.lock().alloc().set_quota(self.rank, bytes);
    }

    /// Trusts the other end of a connection to run this library, as the ranks of a job trust each other. This matters only over RDMA.
    ///
    /// A NIC has one key for a whole [`Pool`](crate::Pool), and one for a whole lease. So by default a connection gets no key to the program's own
    /// memory, whose bytes travel in messages instead, and a box that it delivers is copied once. A trusted peer reaches both through the NIC.
    /// Call this before you expose or send anything to the peer.
    pub fn trust(&self) {
        self.handle.lock().base.trust(self.rank);
    }

    /// Opens the reading end of a pipe from this peer, with room for `capacity` elements in this
    /// rank's memory. The peer opens the other with [`pipe_writer`](Self::pipe_writer) and the same `name`,
    /// before or after. If a name is used again, ends pair up in the order in which they were opened.
    /// Each world has its own names, but closing a split world does not end its pipes.
    ///
    /// # Errors
    ///
    /// If `capacity` is zero or more than 1 GiB, the heap has no room, 4,096 pipes from the peer
    /// are open, or the peer is lost or has closed.
    pub fn pipe_reader<T: Pod>(&self, name: &str, capacity: usize) -> Result<PipeReader<T>> {
        PipeReader::open(&self.handle, self.rank, name, capacity)
    }

    /// Opens the writing end of a pipe to this peer. It waits until that has opened the
    /// [reading end](Self::pipe_reader), and fails if the elements there are not `T`s.
    ///
    /// # Cancel safety
    ///
    /// The reader is taken only as the future returns. Otherwise the next call gets it.
    pub fn pipe_writer<T: Pod>(&self, name: &str) -> Operation<PipeWriter<T>> {
        PipeWriter::open(&self.handle, self.rank, name)
    }

    /// An empty batch of operations on this peer's memory.
    pub fn batch(&self) -> Batch {
        Batch::new(self.handle.clone(), self.rank)
    }

    /// As [`World::flush`](crate::World::flush), for the operations on this peer alone.
    ///
    /// # Cancel safety
    ///
    /// An error that it would have reported is kept for the next flush.
    pub fn flush(&self) -> Operation<()> {
        crate::flush::start(&self.handle, Some(self.rank))
    }

    /// Waits until fewer operations are unfinished on this peer than the
    /// [queue limit](crate::Builder::queue_limit), beyond which new ones fail.
    ///
    /// # Cancel safety
    ///
    /// It reserves nothing.
    pub fn ready(&self) -> Operation<()> {
        Operation::start(
            &self.handle,
            |driver| driver.base.start_ready(self.rank, None),
            finish::done,
        )
    }

    /// Waits until this peer closes its world or the connection, or fails when it is lost.
    ///
    /// # Cancel safety
    ///
    /// It only waits.
    pub fn closed(&self) -> Operation<()> {
        Operation::start(&self.handle, |driver| driver.base.start_closed(self.rank), finish::done)
    }

    /// Closes a connection in good order, on every clone.
    ///
    /// New operations and unmatched receives fail from here on, and at the peer once it hears. What is
    /// under way drains: the peer can still receive what has been sent, and this waits until it has taken
    /// or dropped the large messages. Put a timeout around it, and [`disconnect`](Self::disconnect) a peer that is stuck.
    ///
    /// It fails if the peer is lost first, with an error that [`flush`](Self::flush) has not reported, or
    /// if this is a rank of a world, which closes as a whole.
    ///
    /// # Cancel safety
    ///
    /// Closing goes on for as long as the endpoint lives.
    pub fn close(&self) -> Operation<()> {
        self.handle.send_held(self.rank..=self.rank);
        Operation::start(
            &self.handle,
            |driver| driver.connections().start_close(self.rank),
            finish::done,
        )
    }

    /// Gives this peer up for good, as if it had died. Use it on one that is stuck: everything that
    /// waits on it fails, and a revoke no longer waits for it. An access that it has begun may
    /// still land in a region until that is revoked, and never afterwards. The peer gets an error for it.
    ///
    /// If a rank of this job and host is stopped in the middle of an accumulate, it could undo later updates.
    /// So those of the same 64 KiB fail with [`Poisoned`](crate::ErrorKind::Poisoned), until it resumes or the
    /// region is revoked.
    ///
    /// A rank cannot disconnect itself, so on one's own rank this does nothing.
    pub fn disconnect(&self) {
        self.handle.lock().base.give_up(self.rank);
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Peer");
        fields.field("rank", &self.rank());
        self.address().map(|address| fields.field("address", &address));
        fields.finish()
    }
}
