//! The peers that hold a region, and the way in which each reaches it.

use rma_core::Rank;
use rma_core::control::ControlSegment;
use rma_core::error::Result;
use rma_core::transport::{Locator, Rdma};
use rma_core::wire::{self, Descriptor, RegionId, access, paging};

use super::Regions;
use super::exports::Role;

pub(super) struct Holder {
    pub(super) peer: Rank,
    /// The region's place among those that the peer holds.
    pub(super) slot: usize,
    pub(super) reach: Reach,
    pub(super) locator: Locator,
    /// The runs in the page table that the holder has been sent, if any.
    pub(super) table_runs: usize,
    pub(super) is_lost: bool,
}

/// How a holder reaches a region, which decides what a revoke waits for.
pub(super) enum Reach {
    /// The holder's hazard slots are in this segment. It is kept after a loss, since the peer may still run.
    Mapped(ControlSegment),
    /// The holder must say that its transfers have drained.
    Rdma,
    /// Our transport applies every byte, so a revoke needs nothing from the holder.
    Streamed,
    /// We apply every byte, with the same effect.
    Frames,
}

impl Regions<'_> {
    /// Lets a connected `peer` reach a region, unless it holds that already.
    pub(crate) fn admit_holder(&mut self, index: usize, peer: Rank) -> Result<Descriptor> {
        self.base.link(peer).check_alive()?;
        let holders = &self.own.exports.table[index].holders;
        let place = holders.iter().position(|holder| holder.peer == peer).unwrap_or(holders.len());
        if place == holders.len() {
            self.add_holder(index, peer)?;
        }
        let export = &self.own.exports.table[index];
        let Holder { reach, locator, table_runs, .. } = &export.holders[place];
        Ok(Descriptor {
            id: RegionId { index: index as u64, generation: export.generation },
            locator: *locator,
            len: export.memory.len() as u64,
            element: export.element,
            writable: export.is_writable().into(),
            paging: match export.memory.page_count() {
                None => paging::NONE,
                Some(_) if *table_runs == 0 => paging::ARRAY,
                Some(_) => paging::TABLE,
            },
            access: match reach {
                Reach::Mapped(_) => access::MAPPED,
                Reach::Rdma => access::RDMA,
                Reach::Streamed => access::STREAMED,
                Reach::Frames => access::FRAMES,
            },
        })
    }

    /// Chooses the best way that the link offers and the memory allows. Only the heap can be mapped. The key to the
    /// program's own memory may reach all of its pool and may outlast the region, so only a trusted peer gets one.
    /// The same goes for a key to the span around a message.
    fn add_holder(&mut self, index: usize, peer: Rank) -> Result<()> {
        let (link, export) = (self.base.id(peer), &self.own.exports.table[index]);
        let (writable, extent) =
            (export.is_writable(), export.memory.extent(0, export.memory.len()));
        let (is_in_heap, runs) =
            (extent.segment.is_some(), extent.pages.map_or(0, |it| it.blocks()));
        let is_trusted = !self.base.may_misuse_keys(peer);
        let may_have_key =
            is_in_heap || is_trusted && self.own.peers[link].tables.has_room_for(runs);
        let register = |rdma: &mut dyn Rdma| match export.role {
            Role::Message { .. } if is_trusted => rdma.register_message(peer, extent.hull()),
            _ => rdma.register(peer, extent.hull(), writable),
        };
        let links = &mut self.base.links;
        let neighbour = links[link].neighbour.as_ref().filter(|_| is_in_heap);
        let control = neighbour.map(|neighbour| neighbour.theirs.clone());
        let (reach, locator) = if let (Some(control), Some(mapping)) =
            (control, links.mapping(link))
        {
            (Reach::Mapped(control), mapping.share(peer, extent)?)
        } else {
            match links.rdma(link) {
                Some(rdma) if rdma.is_streamed() => {
                    (Reach::Streamed, rdma.register(peer, extent, writable)?)
                }
                Some(rdma) if may_have_key => match register(rdma) {
                    Err(error) if export.memory.is_foreign() => {
                        rma_core::log!(debug, peer, %error, "packing what cannot be registered");
                        (Reach::Frames, Locator::default())
                    }
                    locator => (Reach::Rdma, locator?),
                },
                _ => (Reach::Frames, Locator::default()),
            }
        };
        let table = extent.pages.filter(|_| matches!(reach, Reach::Rdma)).cloned();
        let table_runs = if table.is_some() { runs } else { 0 };
        let region = RegionId { index: index as u64, generation: export.generation };
        table.inspect(|pages| self.send_page_table(peer, region, pages));
        let slot = self.own.peers[link].held.insert(index);
        let holder = Holder { peer, slot, reach, locator, table_runs, is_lost: false };
        self.own.exports.table[index].holders.push(holder);
        Ok(())
    }

    /// Removes the holders that are known to have stopped using a region.
    pub(super) fn drop_holders(&mut self, index: usize, has_stopped: impl Fn(&Holder) -> bool) {
        let export = &mut self.own.exports.table[index];
        let region = RegionId { index: index as u64, generation: export.generation };
        export.holders.retain(|holder| {
            if !has_stopped(holder) {
                return true;
            }
            let link = self.base.id(holder.peer);
            self.own.peers[link].held.remove(holder.slot);
            self.own.peers[link].tables.runs_sent -= holder.table_runs;
            // The holder of a public region has been told already.
            if holder.table_runs > 0 && export.role != Role::Public {
                self.base.post(holder.peer, wire::Revoke { region });
            }
            if let (Reach::Rdma | Reach::Streamed, Some(rdma)) =
                (&holder.reach, self.base.links.rdma(link))
            {
                rdma.deregister(holder.peer, holder.locator);
            }
            false
        });
    }
}
