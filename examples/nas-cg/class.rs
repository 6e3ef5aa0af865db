//! NASA's problem sizes, and its answers.

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum Class {
    S,
    W,
    A,
}

pub struct Problem {
    pub rows: usize,
    /// The random entries in each of the vectors that the matrix is made from.
    pub nonzer: usize,
    pub shift: f64,
    pub zeta: f64,
}

impl Class {
    pub fn problem(self) -> Problem {
        match self {
            Self::S => Problem { rows: 1400, nonzer: 7, shift: 10.0, zeta: 8.5971775078648 },
            Self::W => Problem { rows: 7000, nonzer: 8, shift: 12.0, zeta: 10.362595087124 },
            Self::A => Problem { rows: 14000, nonzer: 11, shift: 20.0, zeta: 17.130235054029 },
        }
    }
}

impl Problem {
    pub fn is_solved_by(&self, zeta: f64) -> bool {
        (zeta - self.zeta).abs() <= 1e-10 * self.zeta
    }
}
