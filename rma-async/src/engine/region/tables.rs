//! Page tables, which tell a peer that uses RDMA where in their pool the pages of a region lie.
//!
//! A pool has one key, so the origin turns each offset in such a region into one in the pool.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Checked, Violation};
use rma_core::layout::Shape;
use rma_core::transport::SHORT_FRAME;
use rma_core::wire::{self, Descriptor, MOST_PAGE_RUNS, RegionId};

use super::Regions;

/// The offset and the length of a run.
type Run = [u64; 2];

const RUNS_PER_FRAME: usize = wire::packet_room(SHORT_FRAME - size_of::<Run>()) / size_of::<Run>();
const IMPOSSIBLE: Violation = Violation("it sent an impossible page table");

/// The tables that pass between us and one peer.
#[derive(Default)]
pub(super) struct Tables {
    /// The runs in those that the peer has of ours, and in those that we have of the peer's.
    pub(super) runs_sent: usize,
    runs_received: usize,
    /// By the index of their region, each with the number of runs that it came in.
    whole: BTreeMap<u64, (Arc<Shape>, usize)>,
    arriving: Vec<(usize, usize)>,
}

impl Tables {
    pub(super) fn has_room_for(&self, runs: usize) -> bool {
        self.runs_sent + runs <= MOST_PAGE_RUNS
    }

    pub(super) fn of(&self, region: &Descriptor) -> Option<Arc<Shape>> {
        let (pages, _) = self.whole.get(&region.id.index)?;
        (pages.size() as u64 == region.len).then(|| pages.clone())
    }

    pub(super) fn remove(&mut self, region: RegionId) {
        self.runs_received -= self.whole.remove(&region.index).map_or(0, |(_, runs)| runs);
    }

    pub(super) fn forget_received(&mut self) {
        *self = Self { runs_sent: self.runs_sent, ..Self::default() };
    }
}

impl Regions<'_> {
    pub(super) fn send_page_table(&mut self, peer: Rank, region: RegionId, pages: &Shape) {
        let runs: Vec<Run> = (1..pages.pairs()).map(|index| pages.pair(index)).collect();
        self.peer(peer).tables.runs_sent += runs.len();
        let mut parts = runs.chunks(RUNS_PER_FRAME);
        while let Some(part) = parts.next() {
            let frame = wire::PageTable { region, is_last: (parts.len() == 0).into() };
            self.base.post_with(peer, frame.into(), bytemuck::cast_slice(part).into(), None);
        }
    }

    pub(crate) fn on_page_table(
        &mut self,
        peer: Rank,
        wire::PageTable { region, is_last }: wire::PageTable,
        payload: &[u8],
    ) -> Checked {
        let has_rdma = !self.base.links.ends_all_access(self.base.id(peer));
        let (tables, (runs, rest)) = (&mut self.peer(peer).tables, payload.as_chunks::<16>());
        tables.runs_received += runs.len();
        if !has_rdma || runs.is_empty() || !rest.is_empty() || tables.runs_received > MOST_PAGE_RUNS
        {
            return Err(IMPOSSIBLE);
        }
        let read = |run| bytemuck::cast::<[u8; 16], Run>(run).map(|word| word as usize);
        tables.arriving.extend(runs.iter().map(|&run| <(_, _)>::from(read(run))));
        if is_last == 0 {
            return Ok(());
        }
        let runs = tables.arriving.len();
        let pages = Shape::indexed(take(&mut tables.arriving)).map_err(|_| IMPOSSIBLE)?;
        let replaced = tables.whole.insert(region.index, (Arc::new(pages), runs));
        replaced.map_or(Ok(()), |_| Err(IMPOSSIBLE))
    }
}
