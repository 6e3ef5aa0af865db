//! Labelled rows, lists and sizes, as text.

const LABEL: usize = 14;
const WIDTH: usize = 100;
/// A host that runs containers can have hundreds of interfaces.
const MOST_LISTED: usize = 8;

#[derive(Default)]
pub struct Page(pub String);

impl Page {
    /// Each entry starts a line, and what does not fit goes on further in. No entries give no row.
    pub fn row(&mut self, mut label: &str, entries: impl IntoIterator<Item = impl AsRef<str>>) {
        for entry in entries {
            let mut line = format!("{:LABEL$}", std::mem::take(&mut label));
            for (index, word) in words(entry.as_ref()).enumerate() {
                if index > 0 && line.chars().count() + 1 + word.chars().count() > WIDTH {
                    self.line(&line);
                    line = " ".repeat(LABEL + 2);
                } else if index > 0 {
                    line.push(' ');
                }
                line += word;
            }
            self.line(&line);
        }
    }

    /// Settings and file names can hold anything, such as the carriage return of a DOS script.
    pub fn line(&mut self, line: &str) {
        for letter in line.chars() {
            if letter.is_control() {
                self.0.extend(letter.escape_default());
            } else {
                self.0.push(letter);
            }
        }
        self.0.push('\n');
    }
}

/// A command in backquotes stays whole, to be copied, and a bracket stays with the name before it.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let (mut start, mut is_quoted) = (0, false);
    text.char_indices().chain([(text.len(), ' ')]).filter_map(move |(at, letter)| {
        is_quoted ^= letter == '`';
        let may_break = letter == ' ' && !is_quoted && !text[at..].starts_with(" (");
        (may_break || at == text.len()).then(|| &text[std::mem::replace(&mut start, at + 1)..at])
    })
}

/// The values of each key, all in the order of their first appearance.
pub fn group<K: PartialEq, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in pairs {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let first = items.by_ref().take(MOST_LISTED).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first}, and {more} more in --json"),
    }
}

pub fn size(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (bytes.max(1).ilog(1024) as usize).min(units.len() - 1);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), units[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_largest_unit_that_fits() {
        assert_eq!([0, 1000, 65536, 3 << 29].map(size), ["0 B", "1000 B", "64 KiB", "1.5 GiB"]);
    }

    #[test]
    fn lines_do_not_break_in_a_command_or_before_a_bracket() {
        let words: Vec<_> = words("on lo (::1), set `ulimit -l` or `µ s").collect();
        assert_eq!(words, ["on", "lo (::1),", "set", "`ulimit -l`", "or", "`µ s"]);
    }

    #[test]
    fn a_long_list_is_cut_short() {
        let text = list((1..=20).map(|number| number.to_string()));
        assert_eq!(text, "1, 2, 3, 4, 5, 6, 7, 8, and 12 more in --json");
    }
}
