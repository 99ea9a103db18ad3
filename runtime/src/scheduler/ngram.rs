//! N-gram drafts, also called prompt lookup: find where the latest tokens came before, and guess what followed then.
//!
//! It guesses at every token, drafted or not, and so learns for free how often a match of each length goes on.

use std::collections::HashMap;

use crate::kv::is_image;

/// Matches of this length and more share one estimate.
const LONG_MATCH: usize = 12;
/// Candidates are compared over at most this many tokens.
const MAX_COMPARED: usize = 4 * LONG_MATCH;
/// How many earlier places of the last two tokens are candidates, from the latest back.
const MAX_CANDIDATES: usize = 16;
/// The weight of the latest guess in an estimate.
const LEARNING_RATE: f32 = 0.12;

/// Earlier tokens that equal the stream's latest.
#[derive(Clone, Copy)]
struct Match {
    /// The position right after them, where the guess is.
    end: usize,
    len: usize,
}

pub(super) struct Guess {
    pub token: u32,
    /// The chance that it is right, given that the guesses before it were.
    pub chance: f32,
}

pub(super) struct NgramLookup {
    /// For each pair of tokens, where it last ended.
    latest_end: HashMap<[u32; 2], u32>,
    /// For each position, where the pair that ends there ended the time before, or 0 if it is new.
    previous_end: Vec<u32>,
    current: Option<Match>,
    /// By the length of a match, the chance that it goes on.
    chances: [f32; LONG_MATCH + 1],
}

impl NgramLookup {
    pub fn new() -> NgramLookup {
        let chances = std::array::from_fn(|len| 0.9 * len as f32 / LONG_MATCH as f32);
        NgramLookup { latest_end: HashMap::new(), previous_end: vec![0; 2], current: None, chances }
    }

    /// Takes in those of the stream's tokens that are new. It guesses only from `prompt_len` on.
    pub fn update(&mut self, tokens: &[u32], prompt_len: usize) {
        for end in self.previous_end.len()..=tokens.len() {
            let previous = self.latest_end.insert([tokens[end - 2], tokens[end - 1]], end as u32);
            self.previous_end.push(previous.unwrap_or(0));
            if let Some(guessed) = self.current.take() {
                let was_right = tokens[guessed.end] == tokens[end - 1];
                self.chances[guessed.len] += LEARNING_RATE * (f32::from(was_right) - self.chances[guessed.len]);
                // A long match that goes on needs no new search.
                if was_right && guessed.len == LONG_MATCH {
                    self.current = Some(Match { end: guessed.end + 1, len: LONG_MATCH });
                }
            }
            if self.current.is_none() && end >= prompt_len {
                self.current = self.longest_match(&tokens[..end]);
            }
        }
    }

    /// Of equally long matches, the latest wins.
    fn longest_match(&self, tokens: &[u32]) -> Option<Match> {
        let before = |end: usize| Some(self.previous_end[end] as usize).filter(|&previous| previous > 0);
        let candidates = std::iter::successors(before(tokens.len()), |&end| before(end)).take(MAX_CANDIDATES);
        let measure = |end: usize| {
            let backwards = tokens[..end].iter().rev().zip(tokens.iter().rev());
            Match { end, len: backwards.take(MAX_COMPARED).take_while(|(earlier, latest)| earlier == latest).count() }
        };
        let best = candidates.map(measure).max_by_key(|found| (found.len, found.end))?;
        Some(Match { len: best.len.min(LONG_MATCH), ..best })
    }

    /// The tokens that it expects after the stream's, in order.
    pub fn guesses<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = Guess> + 'a {
        let Match { end, len } = self.current.unwrap_or(Match { end: tokens.len(), len: 0 });
        // If the guesses reach the stream's end, the text is in a loop, so they start over.
        let followers = tokens[end..].iter().cycle().take_while(|token| !is_image(token));
        followers.zip(len..).map(|(&token, len)| Guess { token, chance: self.chances[len.min(LONG_MATCH)] })
    }
}
