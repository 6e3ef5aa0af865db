//! The rows of each part, and which of them the command line picks.

use std::fs;

use clap::ValueEnum;

use crate::args::Args;
use crate::row::Transport::{Shm, Tcp};
use crate::row::{Limits, OURS, Part, Row, Transport};
use crate::{Result, targets};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[rustfmt::skip]
const SWEEP_SIZES: [usize; 23] = [
    1, 8, 27,
    64, 65,                   // a cache line, and the largest message that needs no credit
    129, 257,                 // with 65, around what MPICH's libfabric injects
    KIB, KIB + 1,             // packing
    4 * KIB, 16_304, 16_305,  // the largest that a ring of shared memory takes
    32 * KIB, 64 * KIB + 1,
    160 * KIB, 160 * KIB + 1, // eager
    384 * KIB - 1, 384 * KIB, // inline, and from there offloaded
    MIB, 3_000_001, 8 * MIB, 16 * MIB + 1, 64 * MIB,
];
const OVERLAP_SIZES: [usize; 7] =
    [4 * KIB, 64 * KIB, 384 * KIB - 1, 384 * KIB, MIB, 4 * MIB, 16 * MIB];
const RUNTIME_SIZES: [usize; 4] = [8, 4 * KIB, 64 * KIB, MIB];
/// Up to this size MPICH's put over tcp takes less than a round trip, so it does not await delivery.
const MPICH_SMALL_PUT: usize = 128;

pub const TRANSFERS: [&str; 3] = ["put-lat", "get-lat", "pingpong"];
pub const COLLECTIVES: [&str; 4] = ["allreduce", "broadcast", "allgather", "alltoall"];
const COLLECTIVE_SIZES: [usize; 6] = [8, 512, 8 * KIB, 64 * KIB, MIB, 8 * MIB];
/// Each with its sizes, which count elements.
pub const APPS: [(&str, [usize; 4]); 4] = [
    ("transpose", [100, 300, 1000, 2000]),
    ("sort", [1024, 4096, 16_384, 262_144]),
    ("stencil-z", [8, 16, 32, 64]),
    ("tiles", [32, 64, 128, 256]),
];
pub const OVERLAPS: [&str; 2] = ["overlap-put", "overlap-recv"];
pub const PROBLEMS: [&str; 2] = ["nas-mg", "nas-cg"];
const MODES: [&str; 3] = ["adaptive", "poll", "interrupt"];
const RUNTIMES: [&str; 3] = ["multi", "single", "unpinned"];
const PLACES: [&str; 3] = ["thread", "runtime", "manual"];

/// Us and our peers: the MPIs that can be fastest for the kernel. Open MPI's windows do not use its tcp transport.
fn field(transport: Transport, kernel: &str) -> &'static [&'static str] {
    match (transport, kernel) {
        (Shm, "pingpong") => &[OURS, "openmpi-sm", "openmpi-ucx", "mpich"],
        (Shm, _) => &[OURS, "openmpi-sm", "mpich"],
        (Tcp, "pingpong") => &[OURS, "mpich", "openmpi-tcp"],
        (Tcp, _) => &[OURS, "mpich"],
    }
}

fn sweep_limits(row: &Row) -> Option<Limits> {
    let ratio = match row.transport {
        Shm => 0.85,
        Tcp if row.kernel == "put-lat" && row.size <= Some(MPICH_SMALL_PUT) => return None,
        Tcp => 0.7,
    };
    Some(Limits { floor: ratio, goal: ratio })
}

/// The collectives and programs of the targets at more sizes, beside the same peers and with no limits.
fn programs(args: &Args) -> Result<Vec<Row>> {
    let mut targets = targets::parse(targets::BUILT_IN)?;
    targets.dedup_by(|a, b| (a.transport, &a.kernel) == (b.transport, &b.kernel));
    let mut rows = Vec::new();
    for target in targets {
        let sizes: &[usize] = match APPS.iter().find(|(kernel, _)| *kernel == target.kernel) {
            Some((_, sizes)) => sizes,
            None if COLLECTIVES.contains(&&*target.kernel) => &COLLECTIVE_SIZES,
            None => continue,
        };
        let sizes = if args.sizes.is_empty() { sizes } else { &args.sizes };
        let row = Row { part: Part::Programs, limits: None, ..target };
        rows.extend(sizes.iter().map(|&size| row.clone().with_size(size)));
    }
    Ok(rows)
}

fn rows_of(part: Part, args: &Args) -> Result<Vec<Row>> {
    // A row for each transport, kernel and size.
    let grid = |transports: &[Transport],
                kernels: &[&str],
                sizes: &[usize],
                contestants: Option<&[&str]>| {
        let mut rows = Vec::new();
        for &transport in transports {
            for kernel in kernels {
                let row = Row::new(
                    part,
                    transport,
                    kernel,
                    contestants.unwrap_or(field(transport, kernel)),
                );
                let sizes = if args.sizes.is_empty() { sizes } else { &args.sizes };
                rows.extend(sizes.iter().map(|&size| row.clone().with_size(size)));
            }
        }
        rows.into_iter()
    };
    let both = &[Shm, Tcp];
    Ok(match part {
        Part::Targets => match &args.targets {
            None => targets::parse(targets::BUILT_IN)?,
            Some(file) => (|| targets::parse(&fs::read_to_string(file)?))()
                .map_err(|error| format!("cannot read {}: {error}", file.display()))?,
        },
        Part::Programs => programs(args)?,
        Part::Sweep => grid(both, &TRANSFERS, &SWEEP_SIZES, None)
            .map(|row| Row { limits: sweep_limits(&row), ..row })
            .chain(grid(&[Shm], &["memcpy"], &SWEEP_SIZES, Some(&[OURS])))
            .collect(),
        Part::Overlap => grid(both, &OVERLAPS, &OVERLAP_SIZES, None).collect(),
        Part::Progress => grid(both, &["paused"], &[8], Some(&MODES))
            .flat_map(|row| args.pauses.iter().map(move |&pause| row.clone().with_time(pause)))
            .collect(),
        Part::Threads => grid(both, &["threads"], &[8], Some(&[OURS])).collect(),
        Part::Runtime => grid(both, &TRANSFERS, &RUNTIME_SIZES, Some(&RUNTIMES)).collect(),
        Part::Encryption => {
            grid(&[Tcp], &TRANSFERS, &RUNTIME_SIZES, Some(&["off", "on"])).collect()
        }
        Part::Waiting => PROBLEMS
            .map(|kernel| Row {
                group: Some(args.class.to_uppercase()),
                ..Row::new(part, Tcp, kernel, &PLACES)
            })
            .iter()
            .flat_map(|row| args.delays.iter().map(|&delay| row.clone().with_time(delay)))
            .collect(),
    })
}

pub fn rows(args: &Args) -> Result<Vec<Row>> {
    let part = |word: &String| Part::from_str(word, true).ok();
    let named: Vec<Part> = args.words.iter().filter_map(part).collect();
    let is_picked = |part: &&Part| match named[..] {
        [] => args.words.is_empty() || **part == Part::Targets,
        _ => named.contains(part),
    };
    let mut rows = Vec::new();
    for &part in Part::value_variants().iter().filter(is_picked) {
        rows.extend(rows_of(part, args)?);
    }
    rows.retain(|row| args.words.iter().all(|word| part(word).is_some() || row.has_word(word)));
    if args.peers_only {
        let peers_of =
            |row: Row| Row { contestants: row.peers().map(String::from).collect(), ..row };
        rows = rows.into_iter().map(peers_of).filter(|row| !row.contestants.is_empty()).collect();
    }
    if rows.is_empty() {
        return Err(
            "no row has all of those words; --list shows the rows, and --sizes makes others".into(),
        );
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn plan(line: &str) -> Vec<Row> {
        rows(&Args::parse_from(["compare"].into_iter().chain(line.split_whitespace()))).unwrap()
    }

    fn names(line: &str) -> Vec<String> {
        plan(line).iter().map(Row::name).collect()
    }

    #[test]
    fn words_that_name_no_part_pick_targets() {
        assert_eq!(names("shm core 4k"), ["shm put-lat 4096", "shm alloc 4096"]);
        assert_eq!(plan("targets").len(), targets::BUILT_IN.lines().count() - 1);
        assert_eq!(
            plan("").chunk_by(|a, b| a.part == b.part).count(),
            Part::value_variants().len()
        );
    }

    #[test]
    fn parts_add_up_and_other_words_narrow_them() {
        assert_eq!(
            names("threads progress tcp --pauses 50us"),
            ["tcp paused 8 50us", "tcp threads 8"]
        );
        assert_eq!(names("waiting 0.1ms nas-mg --class w"), ["tcp nas-mg W 100us"]);
        assert_eq!(names("sweep memcpy --sizes 3,1m"), ["shm memcpy 3", "shm memcpy 1048576"]);
        assert_eq!(plan("sweep tcp get-lat 8 --peers-only")[0].contestants, ["mpich"]);
    }

    #[test]
    fn programs_run_once_at_each_size_beside_the_peers_of_their_targets() {
        let rows = plan("programs tcp tiles");
        assert_eq!(rows.iter().flat_map(|row| row.size).collect::<Vec<_>>(), [32, 64, 128, 256]);
        assert!(rows.iter().all(|row| row.is_program() && row.limits.is_none()));
        assert_eq!(rows[0].contestants, ["rma", "mpich", "mpich-ucx"]);
        assert_eq!(plan("programs collectives --sizes 16").len(), 2 * COLLECTIVES.len());
    }

    #[test]
    fn the_sweep_has_limits_except_for_small_puts_over_tcp_and_memcpy() {
        let floors =
            |line| plan(line).iter().map(|row| Some(row.limits?.floor)).collect::<Vec<_>>();
        let (shm, tcp) = (Some(0.85), Some(0.7));
        assert_eq!(floors("sweep 8"), [shm, shm, shm, None, tcp, tcp, None]);
        assert_eq!(floors("sweep 129 put-lat"), [shm, tcp]);
    }
}
