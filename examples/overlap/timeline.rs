//! When a worker computed and when it waited, as text.

use std::fmt::Write;
use std::time::Instant;

const COLUMNS: usize = 72;
/// Tiles shown. They come from the middle of a run, where it is steady.
const TILES: usize = 6;

pub struct Timeline {
    start: Instant,
    marks: Vec<f64>,
}

impl Timeline {
    pub fn new() -> Self {
        Self { start: Instant::now(), marks: Vec::new() }
    }

    /// Notes that computing on a tile starts, or that it ends.
    pub fn mark(&mut self) {
        self.marks.push(self.start.elapsed().as_secs_f64());
    }

    pub fn marks(&self) -> &[f64] {
        &self.marks
    }
}

/// The marks of a few tiles from the middle, counted from the first of them.
fn excerpt(marks: &[f64]) -> Vec<f64> {
    let first = (marks.len() / 2).saturating_sub(TILES) / 2 * 2;
    marks[first..].iter().take(2 * TILES).map(|mark| mark - marks[first]).collect()
}

/// Draws each run on one line, all to one scale.
pub fn draw(runs: &[(&str, &[f64])]) -> String {
    let excerpts: Vec<_> = runs.iter().map(|&(name, marks)| (name, excerpt(marks))).collect();
    let span = excerpts.iter().filter_map(|(_, marks)| marks.last().copied()).fold(0.0, f64::max);
    if span == 0.0 {
        return String::new();
    }
    let mut text = format!(
        "\n{:.1} ms of one worker: digits are computing on that tile, dots are waiting\n",
        span * 1e3
    );
    for (name, marks) in excerpts {
        let symbol = |column: usize| {
            let passed = marks
                .partition_point(|&mark| mark <= (column as f64 + 0.5) * span / COLUMNS as f64);
            let tile = char::from(b'1' + (passed / 2) as u8);
            (passed < marks.len()).then_some(if passed % 2 == 1 { tile } else { '.' })
        };
        let _ = writeln!(text, "{name:<11} {}", (0..COLUMNS).map_while(symbol).collect::<String>());
    }
    text
}
