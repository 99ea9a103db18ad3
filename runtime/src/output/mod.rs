//! From the bytes of generated tokens to text that is safe to send.
//!
//! What comes out does not depend on where tokens begin and end: it is the bytes read as UTF-8, with U+FFFD for what
//! is invalid, up to the first stop string to be completed.

mod lines;
mod stop;

pub use lines::LineLimits;
use stop::Stop;

/// One stream's incremental detokenizer, which also watches for its stop strings.
#[derive(Clone)]
pub struct Output {
    /// The first bytes of a character whose rest may be in the next token.
    partial: Vec<u8>,
    /// Text that may turn out to be the start of a stop string.
    held: String,
    stops: Vec<Stop>,
    /// The index of the stop string that ended the text.
    stopped: Option<usize>,
    /// Whether a leading space is still to be dropped. The first byte clears this.
    drop_space: bool,
}

impl Output {
    /// Empty stop strings are ignored. `drop_space` removes one space from the very start, which in a SentencePiece
    /// model's new turn marks the first word and is no part of the text.
    pub fn new(stops: &[String], drop_space: bool) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().map(Stop::new).collect();
        Self { partial: Vec::new(), held: String::new(), stops, stopped: None, drop_space }
    }

    /// Takes one token's bytes, and returns the text, often none, that can now be sent.
    pub fn push(&mut self, mut bytes: &[u8]) -> String {
        if !bytes.is_empty() && std::mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend_from_slice(bytes);
        self.decode(self.partial.len() - incomplete_char_len(&self.partial));
        let sendable = self.held.len() - self.possible_stop_len();
        self.held.drain(..sendable).collect()
    }

    /// How many bytes at the end of `held` may still turn out to begin a stop string.
    fn possible_stop_len(&self) -> usize {
        if self.stopped.is_some() {
            return 0;
        }
        self.stops.iter().map(|stop| stop.matched).max().unwrap_or(0)
    }

    /// The stop string that ended the text, once one has. Nothing more comes out after that.
    pub fn stopped(&self) -> Option<&str> {
        self.stopped.map(|index| self.stops[index].text.as_str())
    }

    /// Returns what was held back, when the answer has ended.
    pub fn flush(&mut self) -> String {
        self.decode(self.partial.len());
        for stop in &mut self.stops {
            stop.matched = 0;
        }
        std::mem::take(&mut self.held)
    }

    /// Moves `len` bytes from `partial` to `held`, and cuts that at a stop string.
    fn decode(&mut self, len: usize) {
        if self.stopped.is_some() {
            return;
        }
        let start = self.held.len();
        self.held.push_str(&String::from_utf8_lossy(self.partial.drain(..len).as_slice()));
        for end in start..self.held.len() {
            let byte = self.held.as_bytes()[end];
            if let Some(index) = self.advance_stops(byte) {
                self.held.truncate(end + 1 - self.stops[index].text.len());
                self.stopped = Some(index);
                return;
            }
        }
    }

    /// Gives every stop string the next byte, and returns the index of the longest one that it completes.
    fn advance_stops(&mut self, byte: u8) -> Option<usize> {
        let mut completed = None;
        let mut longest = 0;
        for (index, stop) in self.stops.iter_mut().enumerate() {
            if stop.advance(byte) && stop.text.len() >= longest {
                longest = stop.text.len();
                completed = Some(index);
            }
        }
        completed
    }
}

/// How many bytes at the end are the valid start of a UTF-8 character that lacks its rest.
fn incomplete_char_len(bytes: &[u8]) -> usize {
    let Some(last_chunk) = bytes.utf8_chunks().last() else { return 0 };
    let tail = last_chunk.invalid();
    // An error without a length means that the input ended too early.
    let is_incomplete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if is_incomplete { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    fn pushed(output: &mut Output, tokens: &[&[u8]]) -> Vec<String> {
        tokens.iter().map(|token| output.push(token)).collect()
    }

    #[test]
    fn a_character_that_spans_tokens_is_sent_whole() {
        let mut output = Output::new(&[], false);
        let sent = pushed(&mut output, &[b"a\xf0\x9f", b"\xa6", b"\x99b", b"\xff", b"\xe2\x82"]);
        assert_eq!(sent, ["a", "", "🦙b", "\u{fffd}", ""]);
        assert_eq!(output.flush(), "\u{fffd}");
    }

    #[test]
    fn text_is_held_only_while_it_could_begin_a_stop_string() {
        let mut output = Output::new(&["END".into(), String::new()], false);
        assert_eq!(pushed(&mut output, &[b"an E", b"N", b"ergy E", b"ND!", b"more"]), ["an ", "", "ENergy ", "", ""]);
        assert_eq!((output.flush().as_str(), output.stopped()), ("", Some("END")));
    }

    #[test]
    fn only_the_very_first_space_is_dropped() {
        assert_eq!(pushed(&mut Output::new(&[], true), &[b"", b"  a", b" b"]), ["", " a", " b"]);
        assert_eq!(pushed(&mut Output::new(&[], true), &[b"a", b" b"]), ["a", " b"]);
    }

    #[test]
    fn any_split_into_tokens_gives_the_text_before_the_first_stop_string() {
        let mut rng = StdRng::seed_from_u64(0);
        let atoms: [&[u8]; 8] = [b"a", b"a", b"a", b"b", b"b", "é".as_bytes(), "€".as_bytes(), b"\xe2\x82"];
        let mut random = |len: std::ops::Range<usize>| -> Vec<u8> {
            (0..rng.random_range(len)).flat_map(|_| atoms.choose(&mut rng).unwrap().to_vec()).collect()
        };
        for round in 0..20_000 {
            let stops = [random(2..7), random(3..7)].map(|stop| String::from_utf8_lossy(&stop).into_owned());
            let bytes = random(0..40);
            let whole = String::from_utf8_lossy(&bytes);
            let first = stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at, stop))).min();

            let mut output = Output::new(&stops, false);
            let text = bytes.chunks(1 + round % 5).map(|token| output.push(token)).collect::<String>();
            assert_eq!(text + &output.flush(), whole[..first.map_or(whole.len(), |found| found.1)]);
            assert_eq!(output.stopped(), first.map(|found| found.2.as_str()));
        }
    }
}
