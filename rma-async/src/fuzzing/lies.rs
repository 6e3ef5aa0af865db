//! Changes the frames of a correct rank, so that what is wrong with them gets past the first checks.

use rma_core::wire::HEADER;

/// Values at the edges of what is checked.
const EDGES: [u64; 24] = [
    0,
    1,
    2,
    3,
    4,
    7,
    8,
    64,
    255,
    4097,
    16_384,
    65_536,
    1 << 20,
    (1 << 20) + 64,
    1 << 24,
    1 << 31,
    u32::MAX as u64,
    1 << 32,
    1 << 32 | 1,
    1 << 43,
    i64::MAX as u64,
    1 << 63,
    u64::MAX - 63,
    u64::MAX,
];
/// Longer than any body, and than the trailer of a call.
const PADDING: usize = 96;

/// What is done to the frame with a number, in four bytes: that number, how, where, and with what.
pub(super) type Lie = [u8; 4];

pub(super) struct Liar {
    lies: Vec<Lie>,
    /// The frames that the rank has meant to send.
    told: Vec<Vec<u8>>,
    sequence: u32,
}

fn word(frame: &[u8], index: usize) -> u64 {
    let words = frame.as_chunks().0;
    u64::from_le_bytes(words[index % words.len()])
}

/// Changes a word after the header.
fn change(frame: &mut [u8], index: usize, how: impl FnOnce(u64) -> u64) {
    if let words @ [_, ..] = frame[HEADER..].as_chunks_mut().0 {
        let place = &mut words[index % words.len()];
        *place = how(u64::from_le_bytes(*place)).to_le_bytes();
    }
}

impl Liar {
    pub(super) fn new(lies: &[Lie]) -> Self {
        Self { lies: lies.into(), told: Vec::new(), sequence: 0 }
    }

    /// The frames that go in place of `honest`.
    pub(super) fn tell(&mut self, honest: Vec<u8>) -> Vec<Vec<u8>> {
        let (number, mut frames) = (self.told.len(), vec![honest.clone()]);
        self.told.push(honest);
        for &[_, how, at, with] in self.lies.iter().filter(|lie| usize::from(lie[0]) == number) {
            let (at, edge) = (usize::from(at), EDGES[usize::from(with) % EDGES.len()]);
            let earlier = &self.told[number - usize::from(with) % (number + 1)];
            let Some(frame) = frames.last_mut() else { break };
            match how % 12 {
                0 => change(frame, at, |_| edge),
                1 => change(frame, at, |old| old & !0 << 32 | edge & !0 >> 32),
                2 => change(frame, at, |old| old & !0 >> 32 | edge << 32),
                3 => change(frame, at, |old| old.wrapping_add_signed((with as i8).into())),
                4 => change(frame, at, |old| old ^ 1 << (with % 64)),
                5 => change(frame, at % 16, |_| word(earlier, at / 16)),
                6 => frame.resize(HEADER + at, with),
                7 => {
                    frame.resize((frame.len() + at * 64).min(rma_core::transport::MAX_FRAME), with)
                }
                8 => retype(frame, with),
                9 => frames.push(earlier.clone()),
                10 => frames.insert(0, earlier.clone()),
                _ => _ = frames.pop(),
            }
        }
        for frame in &mut frames {
            frame[4..HEADER].copy_from_slice(&self.sequence.to_le_bytes());
            self.sequence += 1;
        }
        frames
    }
}

/// Makes it a frame of another kind, with the same first words.
fn retype(frame: &mut Vec<u8>, kind: u8) {
    frame[0] = kind % 64;
    frame.resize(HEADER + PADDING, 0);
    let is_whole =
        |&len: &usize| rma_core::wire::Frame::decode(frame[0].into(), &frame[HEADER..len]).is_ok();
    let len = (HEADER..frame.len()).step_by(8).find(is_whole);
    frame.truncate(len.unwrap_or(HEADER));
}
