//! Random layouts, accumulates and batches, checked against plain `Vec`s.

use std::fmt::Debug;
use std::ops::Range;

use bytemuck::{cast_slice, pod_collect_to_vec};
use proptest::collection::vec;
use proptest::prelude::{Just, Strategy, any, prop_oneof};
use proptest::sample::select;
use rma_async::{Batch, Pod, Replies, Selection, Transfer, Word};

use crate::cases::{Cases, Trial};
use crate::support::*;

/// The offload threshold. Cases lie on both sides of it, and the longest are several chunks.
const OFFLOAD: usize = 32 << 10;
/// From this many bytes on a block moves in place.
const LONG_RUN: usize = 8 << 10;

promises! {
    puts_and_gets_through_any_layouts_agree_with_a_vec([1, 2], |b| b.offload_threshold(OFFLOAD));
    every_reduction_on_every_word_agrees_with_a_vec([1, 2], |b| b.offload_threshold(OFFLOAD));
    any_batches_agree_with_a_vec([1, 2]);
}

#[track_caller]
fn assert_same(what: &str, found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "{what}");
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{what} differs from the model at byte {at:?}");
    }
}

/// One side of an operation.
#[derive(Clone, Debug)]
enum Side {
    Contiguous(usize),
    Strided { block: usize, levels: Vec<(usize, usize)> },
    Subarray { grid: Vec<usize>, ranges: Vec<Range<usize>> },
    Indexed(Vec<Range<usize>>),
}

impl Side {
    /// It selects `block` times the product of `counts` elements. Blocks of `long` move in place.
    fn draw(cases: &mut Cases, block: usize, counts: &[usize], long: usize) -> Self {
        let len = block * counts.iter().product::<usize>();
        let counts = cases.draw(Just(counts.to_vec()).prop_shuffle());
        match cases.draw(0..9) {
            0 | 1 => Self::Contiguous(len),
            2 | 3 => {
                let (mut span, mut levels) = (block, Vec::new());
                for count in counts {
                    let stride = span + cases.draw(0..3usize);
                    levels.push((count, stride));
                    span = stride * count;
                }
                let shuffled = Just(levels.clone()).prop_shuffle();
                Self::Strided { block, levels: cases.draw(prop_oneof![Just(levels), shuffled]) }
            }
            // These levels interleave, and may overlap.
            4 => {
                let level = |count| (count, block * cases.draw(0..12usize) + cases.draw(0..2usize));
                Self::Strided { block, levels: counts.into_iter().map(level).collect() }
            }
            5 | 6 => {
                let (mut grid, mut ranges, mut size) = (Vec::new(), Vec::new(), len);
                for count in [block].into_iter().chain(counts) {
                    let most = if size < 2 * len { 2usize } else { 1 };
                    let (before, after) = cases.draw((0..most, 0..most));
                    grid.insert(0, before + count + after);
                    ranges.insert(0, before..before + count);
                    size = size / count * grid[0];
                }
                Self::Subarray { grid, ranges }
            }
            _ => {
                let lengths = prop_oneof![1..4usize, 1..long / 16 + 2, long - 1..2 * long];
                let lengths = cases.draw(vec((lengths, 0..3usize), 1..5));
                let (mut blocks, mut at, mut left) = (Vec::new(), 0, len);
                for (length, gap) in lengths.into_iter().cycle().take(2000) {
                    blocks.push(at + gap..at + gap + length.min(left));
                    (at, left) = (at + gap + length.min(left), left - length.min(left));
                    if left == 0 {
                        break;
                    }
                }
                blocks.push(at..at + left);
                if cases.draw(0..6) == 0 {
                    let moved = blocks[0].len();
                    blocks[0] = at / 2..at / 2 + moved;
                }
                Self::Indexed(cases.draw(Just(blocks).prop_shuffle()))
            }
        }
    }

    fn indices(&self) -> Vec<usize> {
        match self {
            Self::Contiguous(len) => (0..*len).collect(),
            Self::Strided { block, levels } => {
                levels.iter().fold((0..*block).collect(), |inner: Vec<_>, &(count, stride)| {
                    (0..count).flat_map(|n| inner.iter().map(move |at| at + n * stride)).collect()
                })
            }
            Self::Subarray { grid, ranges } => {
                grid.iter().zip(ranges).fold(vec![0], |outer, (extent, range)| {
                    outer
                        .iter()
                        .flat_map(|at| range.clone().map(move |n| at * extent + n))
                        .collect()
                })
            }
            Self::Indexed(blocks) => blocks.iter().cloned().flatten().collect(),
        }
    }

    fn layout<T: Pod>(&self) -> Result<Option<Layout<T>>> {
        Ok(match self {
            Self::Contiguous(_) => None,
            Self::Strided { block, levels } => Some(Layout::strided(*block, levels)?),
            Self::Subarray { grid, ranges } => Some(Layout::subarray(grid, ranges)?),
            Self::Indexed(blocks) => Some(Layout::indexed(blocks.iter().cloned())?),
        })
    }
}

fn extent(indices: &[usize]) -> usize {
    indices.iter().max().map_or(0, |last| last + 1)
}

fn repeats(indices: &[usize]) -> bool {
    let mut is_seen = vec![false; extent(indices)];
    indices.iter().any(|&at| std::mem::replace(&mut is_seen[at], true))
}

/// What a remote element becomes, given the local one.
type Combine<'a> = &'a dyn Fn(&mut [u8], &[u8]);

type Start<'a, T> = &'a dyn Fn(Selection<'_, T>, Buf<T>) -> Transfer<Buf<T>>;

#[derive(Debug)]
struct Case {
    /// In bytes, of an element.
    size: usize,
    near: Side,
    far: Side,
    offset: usize,
    /// Elements that follow the last one that a layout selects.
    slack: usize,
    fetches: bool,
    notifies: bool,
}

/// The bytes of the buffer and of the region.
#[derive(Clone)]
struct Memory {
    near: Vec<u8>,
    far: Vec<u8>,
}

impl Case {
    /// It moves at most `most` bytes.
    fn draw(cases: &mut Cases, size: usize, most: usize) -> Self {
        let long = LONG_RUN.div_ceil(size);
        let block =
            cases.draw(prop_oneof![2 => 1..4usize, 2 => 1..long / 32 + 2, 1 => long..2 * long]);
        let mut counts = cases.draw(vec(prop_oneof![6 => 1..4usize, 1 => 4..40usize], 0..=8));
        while block * size * counts.iter().product::<usize>() > most && counts.pop().is_some() {}
        let [near, far] = [(); 2].map(|()| Side::draw(cases, block, &counts, long));
        let (offset, slack, fetches, notifies) =
            cases.draw((0..4usize, 0..3usize, any::<bool>(), any::<bool>()));
        Self { size, near, far, offset, slack, fetches, notifies }
    }

    fn contiguous(size: usize, len: usize, fetches: bool) -> Self {
        let (near, far) = (Side::Contiguous(len), Side::Contiguous(len));
        Self { size, near, far, offset: 1, slack: 1, fetches, notifies: false }
    }

    /// The memory before, and after unless the operation must be refused.
    fn model(&self, fill: Fill, combine: Option<Combine<'_>>) -> (Memory, Option<Memory>) {
        let (near, far, size) = (self.near.indices(), self.far.indices(), self.size);
        let near_slack = if matches!(self.near, Side::Contiguous(_)) { 0 } else { self.slack };
        let before = Memory {
            near: fill((extent(&near) + near_slack) * size, 1),
            far: fill((self.offset + extent(&far) + self.slack) * size, 2),
        };
        if (self.fetches && repeats(&near)) || (combine.is_some() && repeats(&far)) {
            return (before, None);
        }
        let mut after = before.clone();
        for (near, far) in near.into_iter().zip(far) {
            let [near, far] = [near, self.offset + far].map(|at| at * size..(at + 1) * size);
            if self.fetches {
                after.near[near.clone()].copy_from_slice(&before.far[far.clone()]);
            }
            combine.inspect(|combine| combine(&mut after.far[far], &before.near[near]));
        }
        (before, Some(after))
    }

    async fn check<T: Pod>(
        &self,
        worlds: &[World],
        (before, after): (Memory, Option<Memory>),
        start: Start<'_, T>,
    ) -> Result<bool> {
        let filled = |world: &World, bytes| world.buf_from(&pod_collect_to_vec::<u8, T>(bytes));
        let (region, remote) = share(worlds, filled(last(worlds), &before.far)?).await?;
        let buffer = filled(&worlds[0], &before.near)?;
        let (near, far) = (self.near.layout()?, self.far.layout()?);
        let whole = Layout::strided(buffer.len(), &[])?;
        let selection = match (&near, &far) {
            (Some(near), Some(far)) => remote.select(far).select_local(near),
            (None, Some(far)) => remote.select(far),
            (near, None) => remote.select_local(near.as_ref().unwrap_or(&whole)),
        };
        let buffer = match start(selection, buffer).await {
            Err(failed) if after.is_none() => {
                assert_eq!(failed.error().kind(), ErrorKind::InvalidInput, "{failed}");
                failed.into_buffer().expect("it comes back")
            }
            outcome => {
                assert!(after.is_some(), "an element was written twice");
                outcome?
            }
        };
        let expected = after.as_ref().unwrap_or(&before);
        assert_same("the buffer", cast_slice(&buffer), &expected.near);
        assert_same(
            "the region",
            cast_slice(&region.get_vec(0, region.len()).await?),
            &expected.far,
        );
        Ok(after.is_some())
    }
}

/// Gives that many bytes, which differ with the salt.
type Fill = fn(usize, u64) -> Vec<u8>;

fn scrambled(salt: u64) -> impl Iterator<Item = u64> {
    (salt << 32..)
        .map(|n| n.wrapping_mul(0x9E37_79B9_7F4A_7C15))
        .map(|n| (n ^ n >> 29).wrapping_mul(n | 1))
}

fn noise(len: usize, salt: u64) -> Vec<u8> {
    let words: Vec<u64> = scrambled(salt).take(len.div_ceil(8)).collect();
    cast_slice(&words)[..len].to_vec()
}

async fn check_transfers<T: Pod>(worlds: &[World], cases: &mut Cases, count: usize) -> Result<()> {
    for _ in 0..count {
        let case = Case::draw(cases, size_of::<T>(), 5 * OFFLOAD);
        let trial = Trial(&case);
        let put: Combine<'_> = &|far, near| far.copy_from_slice(near);
        let start = |selection: Selection<'_, T>, buffer| match (case.fetches, case.notifies) {
            (false, false) => selection.put(case.offset, buffer),
            (false, true) => selection.put_notify(case.offset, buffer, 7),
            (true, false) => selection.get(case.offset, buffer),
            (true, true) => selection.get_notify(case.offset, buffer, 7),
        };
        let model = case.model(noise, (!case.fetches).then_some(put));
        if case.check(worlds, model, &start).await? && case.notifies {
            assert_eq!(last(worlds).notified(7).await?.source(), 0);
        }
        trial.pass();
    }
    Ok(())
}

async fn puts_and_gets_through_any_layouts_agree_with_a_vec(worlds: Vec<World>) -> Result<()> {
    let cases = &mut Cases::new(&worlds);
    check_transfers::<u8>(&worlds, cases, 25).await?;
    check_transfers::<[u8; 3]>(&worlds, cases, 25).await?;
    check_transfers::<u64>(&worlds, cases, 25).await?;
    check_transfers::<[[u64; 256]; 5]>(&worlds, cases, 10).await?;
    assert_pending(&mut last(&worlds).notified(7)).await;
    close(worlds).await
}

/// A reduction, and what it makes of the old element and the new.
type Rule<T> = (Reduction<T>, fn(T, T) -> T);

macro_rules! integer_rules {
    ($type:ty) => {
        [
            (Reduction::SUM, <$type>::wrapping_add),
            (Reduction::scaled_sum(!2), |old, new| old.wrapping_add(new.wrapping_mul(!2))),
            (Reduction::PRODUCT, <$type>::wrapping_mul),
            (Reduction::MIN, <$type>::min),
            (Reduction::MAX, <$type>::max),
            (Reduction::REPLACE, |_, new| new),
            (Reduction::AND, |old, new| old & new),
            (Reduction::OR, |old, new| old | new),
            (Reduction::XOR, |old, new| old ^ new),
        ]
    };
}

macro_rules! float_rules {
    ($type:ty) => {
        [
            (Reduction::SUM, |old, new| old + new),
            (Reduction::scaled_sum(-0.3), |old, new| old + -0.3 * new),
            (Reduction::PRODUCT, |old, new| old * new),
            (Reduction::MIN, <$type>::min),
            (Reduction::MAX, <$type>::max),
            (Reduction::REPLACE, |_, new| new),
        ]
    };
}

/// Numbers of both signs whose sums are rounded, and some NaNs.
fn floats(salt: u64) -> impl Iterator<Item = f64> {
    scrambled(salt).map(|n| if n >> 60 == 3 { f64::NAN } else { n as i64 as f64 / 7e15 })
}

async fn check_rules<T: Word + Debug>(
    worlds: &[World],
    cases: &mut Cases,
    fill: Fill,
    rules: &[Rule<T>],
) -> Result<()> {
    let size = size_of::<T>();
    for &(how, rule) in rules {
        let combine: Combine<'_> = &|far, near| {
            let [old, new] = [&*far, near].map(bytemuck::pod_read_unaligned);
            far.copy_from_slice(bytemuck::bytes_of(&rule(old, new)));
        };
        // A short one is made of atomics, and a long one of vectors and a remainder.
        let (short, long, fetches) = cases.draw((1..8usize, 16..80usize, any::<bool>()));
        for case in [
            Case::contiguous(size, short, fetches),
            Case::contiguous(size, long, !fetches),
            Case::draw(cases, size, 3 * OFFLOAD),
        ] {
            let described = (std::any::type_name::<T>(), how, &case);
            let trial = Trial(&described);
            let start = |selection: Selection<'_, T>, buffer| match case.fetches {
                false => selection.accumulate(case.offset, buffer, how),
                true => selection.get_accumulate(case.offset, buffer, how),
            };
            case.check(worlds, case.model(fill, Some(combine)), &start).await?;
            trial.pass();
        }
    }
    Ok(())
}

async fn every_reduction_on_every_word_agrees_with_a_vec(worlds: Vec<World>) -> Result<()> {
    let singles: Fill =
        |len, salt| floats(salt).take(len / 4).flat_map(|x| (x as f32).to_ne_bytes()).collect();
    let doubles: Fill = |len, salt| floats(salt).take(len / 8).flat_map(f64::to_ne_bytes).collect();
    let cases = &mut Cases::new(&worlds);
    check_rules::<u32>(&worlds, cases, noise, &integer_rules!(u32)).await?;
    check_rules::<i32>(&worlds, cases, noise, &integer_rules!(i32)).await?;
    check_rules::<u64>(&worlds, cases, noise, &integer_rules!(u64)).await?;
    check_rules::<i64>(&worlds, cases, noise, &integer_rules!(i64)).await?;
    check_rules::<f32>(&worlds, cases, singles, &float_rules!(f32)).await?;
    check_rules::<f64>(&worlds, cases, doubles, &float_rules!(f64)).await?;
    close(worlds).await
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Put,
    Get,
    Accumulate,
    GetAccumulate,
    GetValue,
    Load,
    Exchange,
    Fetch,
}

/// A call on the next `len` elements of a target. `choice` picks its reduction or atomic.
#[derive(Debug)]
struct Step {
    call: Call,
    target: usize,
    len: usize,
    choice: usize,
}

/// Checks one reply.
type Check = Box<dyn FnOnce(&Replies) -> Result<()>>;

/// Its words have four bytes, so that replies of other sizes follow one another.
struct Target {
    remote: Remote<i32>,
    model: Vec<i32>,
    /// Where this round has come to.
    next: usize,
}

impl Target {
    const LEN: usize = 24_000;

    fn add(&mut self, batch: &mut Batch, step: &Step, salt: u64) -> Result<Option<Check>> {
        let is_slice =
            matches!(step.call, Call::Put | Call::Get | Call::Accumulate | Call::GetAccumulate);
        // Long ones leave room for a word for each other step.
        let room = (Self::LEN - 400).saturating_sub(self.next);
        let (at, len) = (self.next, if is_slice { step.len.min(room) } else { 1 });
        self.next += len;
        let (remote, place) = (&self.remote, &mut self.model[at..at + len]);
        let (old, new): (_, Vec<i32>) = (place.to_vec(), pod_collect_to_vec(&noise(4 * len, salt)));
        let rules: [Rule<i32>; 9] = integer_rules!(i32);
        let (how, rule) = rules[step.choice];
        let mut apply = |rule: fn(i32, i32) -> i32| {
            place.iter_mut().zip(&new).for_each(|(old, &new)| *old = rule(*old, new));
        };
        let (mut value, mut slice) = (None, None);
        match step.call {
            Call::Put => {
                batch.put(remote, at, &new)?;
                apply(|_, new| new);
            }
            Call::Get => slice = Some(batch.get(remote, at, len)?),
            Call::Accumulate => {
                batch.accumulate(remote, at, &new, how)?;
                apply(rule);
            }
            Call::GetAccumulate => {
                slice = Some(batch.get_accumulate(remote, at, &new, how)?);
                apply(rule);
            }
            Call::GetValue => value = Some(batch.get_value(remote, at)?),
            Call::Load => value = Some(batch.load(remote, at)?),
            Call::Exchange if step.choice < 4 => {
                value = Some(batch.compare_exchange(remote, at, !old[0], new[0])?);
            }
            Call::Exchange => {
                value = Some(batch.compare_exchange(remote, at, old[0], new[0])?);
                apply(|_, new| new);
            }
            Call::Fetch => {
                let (add, min, max) = (Batch::fetch_add, Batch::fetch_min, Batch::fetch_max);
                let (and, or, xor) = (Batch::fetch_and, Batch::fetch_or, Batch::fetch_xor);
                let atomics = [add, add, add, min, max, Batch::swap, and, or, xor];
                value = Some(atomics[step.choice](batch, remote, at, new[0])?);
                apply(if step.choice < 3 { i32::wrapping_add } else { rule });
            }
        }
        Ok((value.is_some() || slice.is_some()).then_some(Box::new(move |replies| {
            let mut found = vec![0; len];
            if let Some(reply) = value {
                found[0] = replies.value(reply)?;
            }
            slice.map(|reply| replies.read(reply, &mut found)).transpose()?;
            assert_same(&format!("the reply from {at}"), cast_slice(&found), cast_slice(&old));
            Ok(())
        })))
    }
}

async fn any_batches_agree_with_a_vec(worlds: Vec<World>) -> Result<()> {
    use Call::*;
    let (peer, cases) = (ends(&worlds)?.0, &mut Cases::new(&worlds));
    let (_first, first) = share_zeros(&worlds, Target::LEN).await?;
    let (_second, second) = share_zeros(&worlds, 2 * Target::LEN).await?;
    let boxes = [peer.alloc(Target::LEN).await?, peer.alloc(Target::LEN).await?];
    let halves = [second.slice(..Target::LEN)?, second.slice(Target::LEN..)?];
    let remotes = [first, boxes[0].slice(..)?, boxes[1].slice(..)?].into_iter().chain(halves);
    let mut targets: Vec<_> =
        remotes.map(|remote| Target { remote, model: vec![0; Target::LEN], next: 0 }).collect();
    let (mut batch, mut salts) = (peer.batch(), 1..);
    for round in 0..12 {
        // Some rounds are so terse that a packet changes region hundreds of times.
        let lengths = match round % 3 {
            0 => (0..3usize).boxed(),
            _ => prop_oneof![20 => 0..4usize, 4 => 4..400usize, 1 => 4050..4100usize, 1 => 4100..9000usize].boxed(),
        };
        let calls = [Put, Get, Accumulate, GetAccumulate, GetValue, Load, Exchange, Fetch];
        let step = (select(calls.to_vec()), 0..targets.len(), lengths, 0..9usize)
            .prop_map(|(call, target, len, choice)| Step { call, target, len, choice });
        let steps = cases.draw(vec(step, if round % 4 == 3 { 0..4 } else { 100..400 }));
        let (trial, mut checks) = (Trial(&steps), Vec::new());
        for (step, salt) in steps.iter().zip(&mut salts) {
            checks.extend(targets[step.target].add(&mut batch, step, salt)?);
        }
        let replies = batch.finish().await?;
        checks.into_iter().try_for_each(|check| check(&replies))?;
        batch = replies.into_batch();
        for Target { remote, model, next } in &mut targets {
            let found = remote.get_vec(0, Target::LEN).await?;
            assert_same("a target", cast_slice(&found), cast_slice(model));
            *next = 0;
        }
        trial.pass();
    }
    close(worlds).await
}
