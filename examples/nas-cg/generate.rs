//! NASA's random matrix: a weighted sum of the outer products of sparse vectors.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::class::Problem;
use crate::nas_random::NasRandom;

/// Values by their column.
pub type Row = BTreeMap<usize, f64>;

const RCOND: f64 = 0.1;

/// The rows in `ours`. Any vector may add to them, so every rank draws all the vectors.
pub fn rows(problem: &Problem, ours: Range<usize>) -> Vec<Row> {
    let mut random = NasRandom::new();
    random.skip(1); // the definition discards the first
    let diagonal = |row| Row::from([(row, RCOND - problem.shift)]);
    let mut rows: Vec<Row> = ours.clone().map(diagonal).collect();
    for i in 0..problem.rows {
        let mut vector = sparse_vector(problem, &mut random);
        vector.insert(i, 0.5);
        let weight = RCOND.powf(i as f64 / problem.rows as f64);
        for (&row, left) in vector.range(ours.clone()) {
            for (&column, right) in &vector {
                *rows[row - ours.start].entry(column).or_default() += weight * left * right;
            }
        }
    }
    rows
}

fn sparse_vector(problem: &Problem, random: &mut NasRandom) -> Row {
    let mut vector = Row::new();
    while vector.len() < problem.nonzer {
        let value = random.draw();
        let position = (random.draw() * problem.rows.next_power_of_two() as f64) as usize;
        if position < problem.rows {
            vector.entry(position).or_insert(value);
        }
    }
    vector
}
