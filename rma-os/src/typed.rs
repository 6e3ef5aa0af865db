//! Tidies text that a person has typed, pasted or saved in a file.

use std::ffi::OsStr;

const QUOTES: [(char, char); 5] = [('"', '"'), ('\'', '\''), ('`', '`'), ('“', '”'), ('‘', '’')];

/// Whether a reader would miss `c`, or take it for a plain space.
pub fn is_unseen(c: char) -> bool {
    let is_format = matches!(
        c,
        '\u{ad}'
            | '\u{61c}'
            | '\u{180e}'
            | '\u{200b}'..='\u{200f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}'
            | '\u{feff}'
    );
    is_format || c.is_control() || (c.is_whitespace() && c != ' ')
}

/// Takes off what surrounds a value: spaces, line ends, unseen characters such as a byte order
/// mark, and pairs of quotes.
pub fn trim(mut text: &str) -> &str {
    loop {
        text = text.trim_matches(|c| c == ' ' || is_unseen(c));
        let unquote = |&(open, close): &(char, char)| text.strip_prefix(open)?.strip_suffix(close);
        match QUOTES.iter().find_map(unquote) {
            Some(inner) => text = inner,
            None => return text,
        }
    }
}

/// As [`trim`], for the name of a file. A name that is not UTF-8 stays as it is.
pub fn trim_file_name(name: &OsStr) -> &OsStr {
    name.to_str().map_or(name, |name| trim(name).as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_surrounds_a_value_is_taken_off() {
        for text in [
            " \ta b\r\n",
            "\u{feff}a b\r\n",
            "\u{a0}a b\u{200b}",
            "\u{202a}a b\u{202c}\0",
            "\u{feff}\" a b \"\r",
            "'\"a b\"'",
            "“a b”",
            "`a b`",
        ] {
            assert_eq!(trim(text), "a b", "{text:?}");
        }
    }

    #[test]
    fn the_value_itself_is_kept() {
        for text in ["", "\"", "\"a", "'a\"", "a\u{200b}b", "cafe\u{301}"] {
            assert_eq!(trim(text), text);
        }
    }

    #[test]
    fn an_error_that_quotes_a_value_shows_every_unseen_character() {
        for c in ('\0'..=char::MAX).filter(|&c| is_unseen(c)) {
            assert!(format!("{:?}", format!("a{c}")).contains('\\'), "{:x}", u32::from(c));
        }
    }
}
