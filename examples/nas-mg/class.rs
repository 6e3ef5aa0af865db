//! NASA's problem sizes, and its answers.

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum Class {
    S,
    W,
    A,
}

pub struct Problem {
    /// The points along each axis of the finest grid.
    pub side: usize,
    pub norm: f64,
}

impl Class {
    pub fn problem(self) -> Problem {
        match self {
            Self::S => Problem { side: 32, norm: 0.5307707005734e-4 },
            Self::W => Problem { side: 128, norm: 0.6467329375339e-5 },
            Self::A => Problem { side: 256, norm: 0.2433365309069e-5 },
        }
    }
}

impl Problem {
    pub fn is_solved_by(&self, norm: f64) -> bool {
        (norm - self.norm).abs() <= 1e-8 * self.norm
    }
}
