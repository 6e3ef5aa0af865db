//! An axis, with ticks at round figures in the units that people use.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

use crate::units::{show_bandwidth, show_number, show_size, show_time};

/// What an axis shows. All but `Percent` are logarithmic.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Bytes,
    Count,
    Time,
    Bandwidth,
    Millions,
    Ratio,
    Percent,
}

/// The share of its length that is left free at each end.
const MARGIN: f64 = 0.04;

impl Scale {
    /// A figure that is missing, absurd, or has no logarithm is left out.
    pub fn can_show(self, value: f64) -> bool {
        (if self == Self::Percent { 0.0 } else { 1e-6 }..1e18).contains(&value)
    }

    fn position(self, value: f64) -> f64 {
        if self == Self::Percent { value } else { value.log2() }
    }

    fn label(self, value: f64) -> String {
        match self {
            Self::Bytes => show_size(value),
            Self::Count => show_number(value),
            Self::Time => show_time(value),
            Self::Bandwidth => show_bandwidth(value),
            Self::Millions => show_number(value / 1e6),
            Self::Ratio => format!("{}x", show_number(value)),
            Self::Percent => format!("{value:.0}%"),
        }
    }

    /// Round figures in ascending order, about `room` of which lie in the span.
    fn ticks(self, least: f64, most: f64, room: f64) -> Vec<f64> {
        let doublings = (most / least).log2();
        match self {
            Self::Percent => {
                let step = if most > 150.0 { 50.0 * (most / 400.0).ceil() } else { 25.0 };
                (0..=8).map(|index| f64::from(index) * step).collect()
            }
            Self::Bytes | Self::Count => {
                let step = (doublings / room).ceil().max(1.0) as usize;
                (0..64).step_by(step).map(|power| 2f64.powi(power)).collect()
            }
            _ => {
                let steps: &[f64] = if doublings > room - 1.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
                (-6..=18)
                    .flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)))
                    .collect()
            }
        }
    }
}

#[derive(Clone)]
pub struct Axis {
    scale: Scale,
    ends: Range<f64>,
    ticks: Vec<f64>,
}

impl Axis {
    /// Holds `values`, of which there must be some. It has `room` for so many labels.
    pub fn new(scale: Scale, room: f64, values: impl Iterator<Item = f64>) -> Self {
        let (mut least, mut most) = values
            .fold((f64::MAX, 0f64), |(least, most), value| (least.min(value), most.max(value)));
        if scale == Scale::Percent {
            (least, most) = (0.0, most.max(100.0));
        } else if most < 2.0 * least {
            (least, most) = (least / 1.5, most * 1.5);
        }
        let mut ticks = scale.ticks(least, most, room);
        // A short span may hold too few ticks, so it grows to the next ones.
        let is_short = !matches!(scale, Scale::Bytes | Scale::Count) && most < 32.0 * least;
        if is_short || scale == Scale::Percent {
            least = ticks.iter().copied().rfind(|&tick| tick <= least).unwrap_or(least);
            // A busy core may measure a little over 100%.
            let reach = if scale == Scale::Percent { 0.98 * most } else { most };
            most = ticks.iter().copied().find(|&tick| tick >= reach).unwrap_or(most);
        }
        ticks.retain(|tick| (least..=most).contains(tick));
        Self { scale, ends: least..most, ticks }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let [start, end, at] =
            [self.ends.start, self.ends.end, *value].map(|value| self.scale.position(value));
        let share = MARGIN + (1.0 - 2.0 * MARGIN) * (at - start) / (end - start);
        first + (share * f64::from(last - first)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> Range<f64> {
        self.ends.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        self.scale.label(*value)
    }
}
