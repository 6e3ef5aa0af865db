//! What a server sends: a reply, an item of a stream, or why a call has failed.

use std::fmt::Display;

use rma_core::element::Element;
use rma_core::matching::Tag;
use serde::Serialize;

use super::encoding;
use super::wire::{self, INLINE, MOST_TEXT, Reply, status};
use crate::engine::driver::Driver;
use crate::memory::Account;
use crate::{Operation, Peer};

pub(super) struct Answer {
    pub(super) body: Vec<u8>,
    pub(super) trailer: Reply,
}

impl Answer {
    pub(super) fn bare(status: u64) -> Self {
        Self::too_large(status, 0, 0)
    }

    pub(super) fn too_large(status: u64, len: usize, limit: usize) -> Self {
        Self { body: Vec::new(), trailer: Reply { status, len: len as u64, limit: limit as u64 } }
    }

    pub(super) fn with_text(status: u64, text: impl Display) -> Self {
        let mut text = text.to_string();
        text.truncate(text.floor_char_boundary(MOST_TEXT));
        Self { body: text.into(), ..Self::bare(status) }
    }

    pub(super) fn failure(text: impl Display) -> Self {
        Self::with_text(status::FAILED, text)
    }

    /// The answer that carries `value`, or else the failure that it comes to.
    pub(super) fn of(status: u64, value: &impl Serialize, limit: usize) -> Self {
        match encoding::encode(value) {
            Ok(body) if body.len() > limit => {
                Self::too_large(status::REPLY_TOO_LARGE, body.len(), limit)
            }
            Ok(body) => Self { body, ..Self::bare(status) },
            Err(why) => Self::failure(format!("cannot encode the reply: {why}")),
        }
    }

    pub(super) fn is_failure(&self) -> bool {
        !matches!(self.trailer.status, status::OK | status::ITEM | status::END)
    }

    /// Whether it needs room in the client's [share](super::share).
    pub(super) fn is_large(&self) -> bool {
        self.body.len() > INLINE
    }

    /// Calls `before` under the engine's lock, and sends the answer. If it `is_followed` by others, it may wait for them.
    /// A large one counts against `account` for as long as it is in the heap.
    pub(super) fn send(
        mut self,
        client: &Peer,
        tag: Tag,
        is_followed: bool,
        account: Option<&Account>,
        before: impl FnOnce(&mut Driver),
    ) -> Operation<()> {
        let (is_large, Peer { handle, rank }) = (self.is_large(), client);
        self.body.extend_from_slice(bytemuck::bytes_of(&self.trailer));
        let mut driver = handle.lock();
        before(&mut driver);
        if is_large {
            drop(driver);
            return client.send_copy(tag, Element::of::<u8>(), &self.body, account);
        }
        handle.count(*rank, 1, self.body.len());
        let send = driver.messages().send_small(*rank, tag, &self.body, is_followed);
        drop(driver);
        wire::sending(client, send)
    }
}
