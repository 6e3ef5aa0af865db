//! One rank's rows, split by who owns the vector entries that they multiply.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::generate::Row;

pub struct Matrix {
    /// Multiplies our own part of a vector.
    pub local: Sparse,
    /// Multiplies the entries that are `needed`, in that order.
    pub remote: Sparse,
    /// The indices of the entries that we need from other ranks, ascending.
    pub needed: Vec<usize>,
}

impl Matrix {
    pub fn new(rows: &[Row], ours: Range<usize>) -> Self {
        let columns = rows.iter().flat_map(Row::keys).copied();
        let needed: BTreeSet<usize> = columns.filter(|column| !ours.contains(column)).collect();
        let needed = Vec::from_iter(needed);
        Self {
            local: Sparse::new(rows, |column| ours.contains(&column).then(|| column - ours.start)),
            remote: Sparse::new(rows, |column| needed.binary_search(&column).ok()),
            needed,
        }
    }
}

/// Compressed sparse rows.
pub struct Sparse {
    rows: Vec<Range<usize>>,
    columns: Vec<u32>,
    values: Vec<f64>,
}

impl Sparse {
    /// Keeps the columns to which `renumber` gives a new number.
    fn new(rows: &[Row], renumber: impl Fn(usize) -> Option<usize>) -> Self {
        let mut sparse = Self { rows: Vec::new(), columns: Vec::new(), values: Vec::new() };
        for row in rows {
            let start = sparse.values.len();
            for (&column, &value) in row {
                if let Some(column) = renumber(column) {
                    sparse.columns.push(column as u32);
                    sparse.values.push(value);
                }
            }
            sparse.rows.push(start..sparse.values.len());
        }
        sparse
    }

    /// Adds this times `vector` to `sums`.
    pub fn multiply_add(&self, vector: &[f64], sums: &mut [f64]) {
        for (row, sum) in self.rows.iter().zip(sums) {
            let entries = self.columns[row.clone()].iter().zip(&self.values[row.clone()]);
            *sum += entries.map(|(&column, value)| value * vector[column as usize]).sum::<f64>();
        }
    }
}
