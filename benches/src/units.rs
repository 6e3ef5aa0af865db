//! Sizes and times as people type and read them. `rma-compare` includes this file too.

use std::time::Duration;

/// A number that may have a fraction, times what `scale_of` makes of the unit behind it.
fn scaled(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().to_lowercase().replace('_', "");
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, scale) = (&text[..end], scale_of(text[end..].trim())?);
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(scale);
    }
    let value = number.parse::<f64>().ok()? * scale as f64;
    (scale > 1 && value < u64::MAX as f64).then_some(value.round() as u64)
}

/// Units are binary however they are spelt, as in the library's settings.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let scale_of = |unit: &str| match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(1 << 10),
        "m" | "mb" | "mi" | "mib" => Some(1 << 20),
        "g" | "gb" | "gi" | "gib" => Some(1 << 30),
        _ => None,
    };
    let bytes = scaled(text, scale_of).and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or("expected a size such as 4096, 64k, 64MiB or 1.5G")
}

pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let scale_of = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1_000),
        "ms" => Some(1_000_000),
        "s" => Some(1_000_000_000),
        "" if text.trim() == "0" => Some(1),
        _ => None,
    };
    let time = scaled(text, scale_of).map(Duration::from_nanos);
    time.filter(|&time| time <= Duration::from_secs(1))
        .ok_or("expected a time of at most 1s with its unit, such as 50us or 2ms")
}

/// Three significant digits, without zeros at the end of a fraction.
pub fn show_number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    let text = format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

fn show(mut value: f64, step: f64, [units @ .., last]: [&str; 4]) -> String {
    for unit in units {
        if value < step - 0.5 {
            return format!("{} {unit}", show_number(value));
        }
        value /= step;
    }
    format!("{} {last}", show_number(value))
}

pub fn show_size(bytes: f64) -> String {
    show(bytes, 1024.0, ["B", "KiB", "MiB", "GiB"])
}

pub fn show_time(ns: f64) -> String {
    show(ns, 1000.0, ["ns", "µs", "ms", "s"])
}

pub fn show_bandwidth(bytes_per_second: f64) -> String {
    show(bytes_per_second, 1000.0, ["B/s", "kB/s", "MB/s", "GB/s"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["64MiB", "64m", " 64 MB ", "65536k", "67_108_864", "67108864B", "0.0625G"] {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        for text in ["", "m", "-1", "1.5", "1e9", "64 lots", "99999999999999999999", "99999999999G"]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_need_a_unit_unless_they_are_zero() {
        for text in ["1500us", "1.5 MS", "1500µs", "0.0015s"] {
            assert_eq!(parse_time(text), Ok(Duration::from_micros(1500)), "{text}");
        }
        assert_eq!(parse_time("0"), Ok(Duration::ZERO));
        assert!(parse_time("50").is_err() && parse_time("2s").is_err());
    }

    #[test]
    fn figures_are_shown_in_the_unit_that_suits_them() {
        let times = [0.0, 17.04, 100.0, 999.9, 1520.0, 3e9].map(show_time);
        assert_eq!(times, ["0 ns", "17 ns", "100 ns", "1 µs", "1.52 µs", "3 s"]);
        assert_eq!([1000.0, 4096.0, 67108864.0].map(show_size), ["1000 B", "4 KiB", "64 MiB"]);
        assert_eq!(show_bandwidth(2.5e10), "25 GB/s");
    }
}
