//! Work that is too long to do under the lock: large copies, allocations and reductions.
//!
//! The progress task takes such work, and so does any future that is being awaited.

use std::ops::DerefMut;
use std::sync::Arc;

use rma_core::ops::OpId;

use super::Driver;
use super::services::Services;
use crate::engine::alloc::Application;
use crate::engine::base::Service;
use crate::engine::collective::Merging;
use crate::engine::rma::Piece;
use crate::memory::{Fill, Heap};

pub(crate) enum Offload {
    Copy(Piece),
    /// Allocates so many bytes for the message with this key.
    Message(usize, usize),
    Lease(Application),
    Merge(Box<Merging>),
}

impl Offload {
    #[inline(always)]
    pub(crate) fn is_due(services: &Services) -> bool {
        services.rma.has_copies()
            || services.messages.needs_memory()
            || services.alloc.has_applications()
            || services.collectives.has_mergings()
    }

    /// Takes a chunk of the `awaited` operation if it has one, and otherwise the oldest work. Allocations
    /// and reductions of more than `most` bytes are left to the progress task.
    pub(crate) fn take(
        services: &mut Services,
        awaited: Option<OpId>,
        most: usize,
    ) -> Option<Self> {
        let own = awaited.and_then(|id| match services.base.ops[id].service {
            Service::Rma => services.rma().transfer_of(id),
            Service::Message => services.messages().transfer_of(id),
            _ => None,
        });
        (own.and_then(|key| services.rma().take_piece(key, true)).map(Self::Copy))
            .or_else(|| {
                services.messages.take_allocation(most).map(|(key, len)| Self::Message(key, len))
            })
            .or_else(|| services.alloc.take_application(most).map(Self::Lease))
            .or_else(|| services.collectives.take_merging(most).map(Self::Merge))
            .or_else(|| {
                let key = services.rma.oldest_copy()?;
                services.rma().take_piece(key, awaited.is_some()).map(Self::Copy)
            })
    }

    /// Does the work with no lock held, and then takes the `lock` to hand the result to its service.
    pub(crate) fn run<G: DerefMut<Target = Driver>>(
        self,
        heap: &Arc<Heap>,
        lock: impl FnOnce() -> G,
    ) -> G {
        let mut driver;
        match self {
            Self::Copy(piece) => {
                let copied = piece.copy();
                driver = lock();
                driver.rma().on_piece_copied(copied);
            }
            Self::Message(key, len) => {
                let memory = heap.allocate(len, Fill::Anything);
                driver = lock();
                driver.messages().on_memory(key, memory);
            }
            Self::Lease(application) => {
                let memory = application.allocate(heap);
                driver = lock();
                driver.alloc().on_memory(application, memory);
            }
            Self::Merge(mut merging) => {
                merging.run();
                driver = lock();
                driver.collectives().on_merged(*merging);
            }
        }
        driver.drain();
        driver
    }
}
