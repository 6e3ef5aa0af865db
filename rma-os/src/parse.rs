//! Reads values as people type them. An error says what would have been right.

use std::ops::RangeInclusive;
use std::time::Duration;

pub type Parsed<T> = Result<T, String>;

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        format!("one of {}", choices.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", "))
    })
}

/// A number that may have a fraction, times what `scale_of` makes of the unit behind it.
fn scaled(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().to_lowercase().replace('_', "");
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale = scale_of(unit.trim())?;
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(scale);
    }
    let value = number.parse::<f64>().ok()? * scale as f64;
    (scale > 1 && value < u64::MAX as f64).then_some(value.round() as u64)
}

pub fn size(text: &str) -> Parsed<usize> {
    let scale_of = |unit: &str| {
        let prefix = unit.strip_suffix('b').unwrap_or(unit);
        let prefix = prefix.strip_suffix('i').filter(|prefix| !prefix.is_empty()).unwrap_or(prefix);
        ["", "k", "m", "g", "t"]
            .iter()
            .position(|&known| known == prefix)
            .map(|power| 1 << (10 * power))
    };
    scaled(text, scale_of)
        .map(|bytes| bytes as usize)
        .ok_or_else(|| "a size such as 4096, 64k, 512MiB or 1.5G".into())
}

pub fn count(text: &str) -> Parsed<usize> {
    let count = scaled(text, |unit| unit.is_empty().then_some(1));
    count.map(|count| count as usize).ok_or_else(|| "a whole number such as 1000".into())
}

pub fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse()) {
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err("a range of ports from 1 to 65535, such as 7000-7099".into()),
    }
}

pub fn duration(text: &str) -> Parsed<Duration> {
    let scale_of = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1_000),
        "ms" => Some(1_000_000),
        "s" | "sec" => Some(1_000_000_000),
        "m" | "min" => Some(60_000_000_000),
        "h" => Some(3_600_000_000_000),
        "" if text.trim() == "0" => Some(1),
        _ => None,
    };
    scaled(text, scale_of)
        .map(Duration::from_nanos)
        .ok_or_else(|| "a time with its unit, such as 50us, 2ms or 1s".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in [
            "64MiB",
            "64m",
            " 64 M ",
            "64mb",
            "64Mi",
            "65536k",
            "67_108_864",
            "67108864B",
            "0.0625G",
            "64M\r",
        ] {
            assert_eq!(size(text), Ok(64 << 20), "{text}");
        }
        for text in [
            "",
            "m",
            "-1",
            "1.5",
            "1,5G",
            "64 lots",
            "1e9",
            "64ib",
            "99999999999999999999",
            "20000000T",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ports_are_a_range_or_one_port() {
        for text in ["7000-7099", "7000 - 7099", "7000:7099", "7000–7099"] {
            assert_eq!(ports(text), Ok(7000..=7099), "{text}");
        }
        assert_eq!(ports("80"), Ok(80..=80));
        for text in ["0-9", "9-7", "1-65536", "7000-", "80,81", "http"] {
            assert!(ports(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_need_a_unit_unless_they_are_zero() {
        for text in ["1500us", "1.5 MS", "1500µs", "0.0015s"] {
            assert_eq!(duration(text), Ok(Duration::from_micros(1500)), "{text}");
        }
        assert_eq!(duration(" 0"), Ok(Duration::ZERO));
        assert!(duration("50").is_err());
    }
}
