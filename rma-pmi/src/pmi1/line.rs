//! The text of PMI-1: lines of `name=value` words, and our encoding of bytes within a word.

/// A line from the launcher, without its newline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line(String);

impl Line {
    /// `None` unless the bytes are one line of text that starts with a command.
    pub fn parse(bytes: &[u8]) -> Option<Line> {
        let text = str::from_utf8(bytes).ok()?;
        let command = text.split_ascii_whitespace().next()?.strip_prefix("cmd=")?;
        let plain = !text.chars().any(|c| c.is_control() && c != '\t');
        (plain && !command.is_empty()).then(|| Line(text.into()))
    }

    /// The first value of that name. Words without `=` continue a message, and are skipped.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// Whether it reports a failure. Some launchers leave `rc` out when all is well.
    pub fn is_refusal(&self) -> bool {
        self.field("rc").is_some_and(|code| code != "0")
    }

    /// The whole line.
    pub fn text(&self) -> &str {
        &self.0
    }
}

/// Hex digits, then a mark that says whether more pieces follow. The mark also keeps the word from
/// being empty, and shows when a launcher has cut it short.
pub fn encode_piece(bytes: &[u8], last: bool) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    let digits = digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)]));
    digits.chain([if last { '.' } else { '+' }]).collect()
}

/// The bytes, and whether the piece is the last. Only that one may be empty.
pub fn decode_piece(word: &str) -> Option<(Vec<u8>, bool)> {
    let (digits, last) = match word.as_bytes() {
        [digits @ .., b'.'] => (digits, true),
        [digits @ .., b'+'] if !digits.is_empty() => (digits, false),
        _ => return None,
    };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let bytes = digits.chunks(2).map(|pair| match *pair {
        [high, low] => u8::try_from(digit(high)? << 4 | digit(low)?).ok(),
        _ => None,
    });
    Some((bytes.collect::<Option<_>>()?, last))
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::watchdog::watchdog;

    proptest! {
        #[test]
        fn no_input_panics(start in "(cmd=)?", rest in vec(any::<u8>(), 0..8), word in ".{0,9}[.+]") {
            let _watchdog = watchdog();
            for rest in [&rest, word.as_bytes()] {
                if let Some(line) = Line::parse(&[start.as_bytes(), rest].concat()) {
                    prop_assert!(line.field("cmd").is_some_and(|command| !command.is_empty()));
                }
            }
            decode_piece(&word);
        }

        #[test]
        fn every_field_is_found(fields in btree_map("[ab_]{1,4}", "[!-~]{0,9}", 0..6), gap in " {1,3}") {
            let _watchdog = watchdog();
            let words = fields.iter().map(|(name, value)| format!("{gap}{name}={value} stray"));
            let line = Line::parse(format!("cmd=x{}", words.collect::<String>()).as_bytes()).unwrap();
            for (name, value) in &fields {
                prop_assert_eq!(line.field(name), Some(value.as_str()));
            }
            prop_assert_eq!(line.field("stray"), None);
        }

        #[test]
        fn a_piece_decodes_whole_or_not_at_all(bytes in vec(any::<u8>(), 1..40), last: bool) {
            let _watchdog = watchdog();
            let word = encode_piece(&bytes, last);
            prop_assert_eq!(decode_piece(&word), Some((bytes, last)));
            prop_assert!((0..word.len()).all(|len| decode_piece(&word[..len]).is_none()));
        }
    }
}
