//! Applies any bytes as parcels, which is how batches, atomics, accumulates and layouts arrive.

use std::cell::RefCell;

use rma_core::board::Board;
use rma_core::catalogue::Received;
use rma_core::parcel::{Item, Parcel};
use rma_core::wire::{self, MAX_PARCEL, RegionId};

use super::GUARD;
use crate::engine::{Unpacker, new_board};
use crate::memory::{Fill, Gatehouse, Heap, Lent, Raw};

const LEN: usize = 1001;
const MARGIN: usize = 4096;

/// A writable region and a read-only one, each between guards.
struct Target {
    board: Board,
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
            board: new_board().unwrap().1,
            regions: [writable, read_only].map(Lent::new),
            guards,
        }
    }
}

thread_local! {
    static TARGET: RefCell<Target> = RefCell::new(Target::new());
}

/// What the items at the start of `parcel` fetch.
fn fetched(mut parcel: &[u8]) -> usize {
    std::iter::from_fn(|| Item::read(&mut parcel).ok()).map(|item| item.fetched()).sum()
}

/// The input is a parcel, which starts out aimed at the writable region. It is applied twice, the second time
/// with the layouts that the first has left, and with less room for its answer than it needs.
pub fn parcels(input: &[u8]) {
    let mut start = Parcel::default();
    start.region(RegionId::default());
    let (parcel, mut layouts) = ([start.bytes(), input].concat(), Received::default());
    TARGET.with_borrow(|Target { board, regions, guards }| {
        let view_of = |id: RegionId| {
            let (gates, region) = (board.gates(0), id.index as usize);
            Some(regions.get(region)?.view(Some(Gatehouse {
                gates,
                region,
                thread: 0,
                may_close: true,
            })))
        };
        for room in [fetched(&parcel), fetched(&parcel) / 2] {
            let packed = wire::Packed { fetched: room.min(MAX_PARCEL) as u32, followed: 0 };
            let outcome = Unpacker::new(packed, Vec::new()).apply(&parcel, &mut layouts, view_of);
            assert!(!matches!(outcome, Ok(false)), "it has left a gate closed");
        }
        let whole = [GUARD; MARGIN];
        assert!(guards.iter().all(|guard| whole.starts_with(guard.bytes())));
    });
}
