//! Fits time = latency + size / bandwidth, after foMPI's performance models.

/// Neither term is negative.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub latency_ns: f64,
    pub ns_per_byte: f64,
}

impl Model {
    /// The least squares of the relative errors over (bytes, ns), for the absolute ones would let the
    /// largest size decide the latency. It needs two sizes that differ, and times above zero.
    pub fn fit(points: &[(f64, f64)]) -> Option<Self> {
        if points.iter().all(|&(size, _)| size == points[0].0)
            || points.iter().any(|&(_, ns)| ns <= 0.0)
        {
            return None;
        }
        let sum = |term: &dyn Fn(f64, f64) -> f64| -> f64 {
            points.iter().map(|&(size, ns)| term(size, ns) / (ns * ns)).sum()
        };
        let weight = sum(&|_, _| 1.0);
        let (mean_size, mean_ns) = (sum(&|size, _| size) / weight, sum(&|_, ns| ns) / weight);
        let slope = sum(&|size, ns| (size - mean_size) * (ns - mean_ns))
            / sum(&|size, _| (size - mean_size).powi(2));
        let ns_per_byte = slope.max(0.0);
        Some(match mean_ns - ns_per_byte * mean_size {
            latency_ns @ 0.0.. => Self { latency_ns, ns_per_byte },
            _ => {
                let ns_per_byte = sum(&|size, ns| size * ns) / sum(&|size, _| size * size);
                Self { latency_ns: 0.0, ns_per_byte }
            }
        })
    }

    /// The size at which it is furthest from `points`, and its relative error there.
    pub fn worst(self, points: &[(f64, f64)]) -> Option<(f64, f64)> {
        let error = |&(size, ns): &(f64, f64)| {
            (size, (self.latency_ns + size * self.ns_per_byte) / ns - 1.0)
        };
        points.iter().map(error).max_by(|a, b| a.1.abs().total_cmp(&b.1.abs()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line() -> Vec<(f64, f64)> {
        (0..=26).map(|power| f64::from(1 << power)).map(|size| (size, 20.0 + size / 32.0)).collect()
    }

    #[test]
    fn a_line_is_found_again() {
        let model = Model::fit(&line()).unwrap();
        assert!(
            (model.latency_ns - 20.0).abs() < 1e-6 && (model.ns_per_byte * 32.0 - 1.0).abs() < 1e-6
        );
    }

    #[test]
    fn a_slow_largest_size_leaves_the_latency_alone() {
        let mut points = line();
        points[26].1 *= 3.0;
        let model = Model::fit(&points).unwrap();
        let (size, error) = model.worst(&points).unwrap();
        assert!((model.latency_ns - 20.0).abs() < 0.5, "{model:?}");
        assert!(size == points[26].0 && error < -0.6);
    }

    #[test]
    fn neither_term_is_negative() {
        assert_eq!(Model::fit(&[(1.0, 30.0), (2.0, 20.0)]).unwrap().ns_per_byte, 0.0);
        assert_eq!(Model::fit(&[(10.0, 1.0), (20.0, 100.0)]).unwrap().latency_ns, 0.0);
    }

    #[test]
    fn too_little_gives_no_model() {
        for points in [&[][..], &[(8.0, 5.0)], &[(8.0, 5.0), (8.0, 6.0)], &[(1.0, 0.0), (2.0, 1.0)]]
        {
            assert!(Model::fit(points).is_none());
        }
    }
}
