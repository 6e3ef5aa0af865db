//! Drives the state machines of a window on every rank of a huge job, and counts what each one costs.
//!
//!     cargo run --release -p rma-sim --example scale -- 1024 65536 1048576
//!
//! With `collectives` before the sizes, it counts the steps and bytes of each collective instead.
//! It fails if a cost grows faster than it should.

mod collectives;
mod fence;
mod job;
mod locks;
mod pscw;

use std::process::ExitCode;

use rma_core::Rank;
use rma_core::lane::MOST_RANKS;

/// The job that the memory of larger ones is held against. In a power of two no header comes early, and so none is kept.
const SMALL: Rank = 100;

/// Each figure is that of the rank for which it is highest.
struct Costs {
    fence: job::Cost,
    pscw: job::Cost,
    exclusive: usize,
    shared: usize,
    all: usize,
    lock_bytes: usize,
}

impl Costs {
    fn of(ranks: Rank) -> Self {
        let (fence, pscw) = (fence::cost(ranks), pscw::cost(ranks));
        let ([exclusive, shared, all], lock_bytes) = locks::costs(ranks);
        Self { fence, pscw, exclusive, shared, all, lock_bytes }
    }

    fn bytes(&self) -> [usize; 3] {
        [self.fence.bytes, self.pscw.bytes, self.lock_bytes]
    }

    fn check(&self, ranks: Rank, small: &Self) {
        assert!(self.fence.messages <= ranks.ilog2() as usize + 2);
        assert_eq!(self.pscw.messages, 2 * pscw::NEIGHBOURS);
        assert_eq!([self.exclusive, self.shared, self.all], [2, 1, 1]);
        let (bytes, small) = (self.bytes(), small.bytes());
        assert!(
            bytes.iter().zip(small).all(|(&bytes, small)| bytes <= small),
            "{bytes:?} > {small:?}"
        );
    }
}

fn main() -> ExitCode {
    let parse = |text: String| text.trim().replace([',', '_'], "").parse().ok();
    let mut args = std::env::args().skip(1).peekable();
    let wants_collectives = args.next_if_eq("collectives").is_some();
    let sizes: Option<Vec<Rank>> = args.map(parse).collect();
    let is_valid = |sizes: &Vec<Rank>| sizes.iter().all(|size| (SMALL..=MOST_RANKS).contains(size));
    let Some(sizes) = sizes.filter(|sizes| !sizes.is_empty() && is_valid(sizes)) else {
        eprintln!(
            "usage: scale [collectives] RANKS...    each from {SMALL} to {MOST_RANKS}; a million take 3 GiB"
        );
        return ExitCode::from(2);
    };
    if wants_collectives {
        sizes.into_iter().for_each(collectives::report);
        return ExitCode::SUCCESS;
    }
    println!(
        "| ranks | messages: fence | post and complete | atomics: exclusive | shared | lock-all | bytes: `Fence` | `Pscw` | `Locks` |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    let small = Costs::of(SMALL);
    for ranks in sizes {
        let costs = Costs::of(ranks);
        let Costs { fence, pscw, exclusive, shared, all, .. } = &costs;
        let counts = [ranks as usize, fence.messages, pscw.messages, *exclusive, *shared, *all];
        let cells: Vec<_> = counts.iter().chain(&costs.bytes()).map(usize::to_string).collect();
        println!("| {} |", cells.join(" | "));
        costs.check(ranks, &small);
    }
    ExitCode::SUCCESS
}

/// Bytes are counted for the whole process, so the tests take turns.
#[cfg(test)]
static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());

#[test]
fn a_thousand_ranks_cost_no_more_than_they_should() {
    let _turn = TURN.lock();
    let small = Costs::of(SMALL);
    for ranks in [1000, 1024] {
        Costs::of(ranks).check(ranks, &small);
    }
}
