//! Sizes and times as people type and read them. `rma-compare` includes this file too.

use std::time::Duration;

pub fn parse_size(text: &str) -> Result<usize, String> {
    rma_os::parse::size(text).map_err(|expected| format!("expected {expected}"))
}

pub fn parse_time(text: &str) -> Result<Duration, String> {
    let time = rma_os::parse::duration(text).ok().filter(|&time| time <= Duration::from_secs(1));
    time.ok_or_else(|| "expected a time of at most 1s with its unit, such as 50us or 2ms".into())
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
    fn a_time_is_at_most_a_second() {
        assert_eq!(parse_time("1.5 MS"), Ok(Duration::from_micros(1500)));
        assert!(parse_time("2s").is_err());
    }

    #[test]
    fn figures_are_shown_in_the_unit_that_suits_them() {
        let times = [0.0, 17.04, 100.0, 999.9, 1520.0, 3e9].map(show_time);
        assert_eq!(times, ["0 ns", "17 ns", "100 ns", "1 µs", "1.52 µs", "3 s"]);
        assert_eq!([1000.0, 4096.0, 67108864.0].map(show_size), ["1000 B", "4 KiB", "64 MiB"]);
        assert_eq!(show_bandwidth(2.5e10), "25 GB/s");
    }
}
