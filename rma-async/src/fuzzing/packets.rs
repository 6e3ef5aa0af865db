//! Applies any bytes as packets, which is how batches, atomics, accumulates and layouts arrive.

use std::cell::RefCell;

use rma_core::catalogue::Received;
use rma_core::control::ControlSegment;
use rma_core::packet::{Item, Packet};
use rma_core::wire::{self, MAX_PACKET, RegionId};

use super::GUARD;
use crate::engine::base::new_control;
use crate::engine::rma::Unpacker;
use crate::memory::{Fill, Heap, Lent, Raw, Stripes};

const LEN: usize = 1001;
const MARGIN: usize = 4096;

/// A writable region and a read-only one, each between guards.
struct Target {
    control: ControlSegment,
    regions: [Lent; 2],
    guards: Vec<Raw>,
}

impl Target {
    fn new() -> Self {
        let (heap, mut guards) = (Heap::new(1 << 20), Vec::new());
        let mut between_guards = || {
            let mut front = heap.allocate(LEN + 2 * MARGIN, Fill::Anything).unwrap();
            front.bytes_mut().fill(GUARD);
            let mut middle = front.split_off(MARGIN);
            guards.extend([front, middle.split_off(LEN)]);
            middle
        };
        let (writable, read_only) = (between_guards(), between_guards().freeze());
        guards.push(read_only.share(0, LEN));
        Self {
            control: new_control().unwrap().1,
            regions: [writable, read_only].map(Lent::new),
            guards,
        }
    }
}

thread_local! {
    static TARGET: RefCell<Target> = RefCell::new(Target::new());
}

/// What the items at the start of `packet` fetch.
fn fetched(mut packet: &[u8]) -> usize {
    std::iter::from_fn(|| Item::read(&mut packet).ok()).map(|item| item.fetched()).sum()
}

/// The input is a packet, which starts out aimed at the writable region. It is applied twice, the second time
/// with the layouts that the first has left, and with less room for its answer than it needs.
pub fn packets(input: &[u8]) {
    let mut start = Packet::default();
    start.region(RegionId::default());
    let (packet, mut layouts) = ([start.bytes(), input].concat(), Received::default());
    TARGET.with_borrow(|Target { control, regions, guards }| {
        let view_of = |id: RegionId| {
            let (locks, region) = (control.locks(0), id.index as usize);
            Some(regions.get(region)?.view(Some(Stripes { locks, region, thread: 0 })))
        };
        for room in [fetched(&packet), fetched(&packet) / 2] {
            let packed = wire::Packed { fetched: room.min(MAX_PACKET) as u32, followed: 0 };
            let outcome = Unpacker::new(packed, Vec::new()).apply(&packet, &mut layouts, view_of);
            assert!(!matches!(outcome, Ok(false)), "it has left a stripe lock closed");
        }
        let whole = [GUARD; MARGIN];
        assert!(guards.iter().all(|guard| whole.starts_with(guard.bytes())));
    });
}
