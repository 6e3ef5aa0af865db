//! Reads values as people type them.

use std::time::Duration;

/// Units are binary however they are spelt, as in the library's settings.
pub fn size(text: &str) -> Result<usize, &'static str> {
    bytes(&text.trim().to_lowercase().replace('_', ""))
        .ok_or("expected a size such as 4096, 64k, 512MiB or 1.5G")
}

fn bytes(text: &str) -> Option<usize> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let prefix = unit.strip_suffix('b').unwrap_or(unit).trim_start();
    let prefix = prefix.strip_suffix('i').filter(|prefix| !prefix.is_empty()).unwrap_or(prefix);
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix)?;
    let scale = 1 << (10 * power);
    if let Ok(whole) = number.parse::<usize>() {
        return whole.checked_mul(scale);
    }
    let value = number.parse::<f64>().ok()? * scale as f64;
    (scale > 1 && value < usize::MAX as f64).then_some(value as usize)
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches(['s', 'S']).trim_end().parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .ok_or("expected a number of seconds, such as 5 or 0.5")
}
