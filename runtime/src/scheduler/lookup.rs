//! Drafts from the context: after tokens that came before, what followed them then.
//!
//! It guesses at every token, drafted or not, and so learns for free how often a match of each length goes on.

use std::collections::HashMap;

use crate::kv::is_image;

/// Matches are told apart up to this length.
const LONGEST: usize = 12;
/// Earlier places of a pair that are compared, the latest first.
const TRIED: usize = 16;
/// The weight of the latest guess in a chance.
const LEARNING: f32 = 0.12;

pub(super) struct Lookup {
    /// Where each pair of tokens ended last.
    latest: HashMap<[u32; 2], u32>,
    /// For each place, where its pair ended before that, or 0.
    earlier: Vec<u32>,
    /// The place of the token that is guessed next, and the length of the match before it.
    guess: Option<(usize, usize)>,
    /// By the length of a match, the chance that it goes on.
    chances: [f32; LONGEST + 1],
}

impl Lookup {
    pub fn new() -> Lookup {
        let chances = std::array::from_fn(|len| 0.9 * len as f32 / LONGEST as f32);
        Lookup { latest: HashMap::new(), earlier: vec![0; 2], guess: None, chances }
    }

    /// Takes in the tokens that are new. It guesses only from `prompt_len` on.
    pub fn follow(&mut self, tokens: &[u32], prompt_len: usize) {
        for end in self.earlier.len()..=tokens.len() {
            self.earlier.push(self.latest.insert([tokens[end - 2], tokens[end - 1]], end as u32).unwrap_or(0));
            if let Some((place, len)) = self.guess.take() {
                let hit = tokens[place] == tokens[end - 1];
                self.chances[len] += LEARNING * (f32::from(hit) - self.chances[len]);
                self.guess = (hit && len == LONGEST).then_some((place + 1, LONGEST));
            }
            if self.guess.is_none() && end >= prompt_len {
                self.guess = self.longest_match(&tokens[..end]);
            }
        }
    }

    fn longest_match(&self, tokens: &[u32]) -> Option<(usize, usize)> {
        let places =
            std::iter::successors(Some(tokens.len()), |&place| Some(self.earlier[place] as usize).filter(|&at| at > 0));
        let matched = |place: usize| {
            let pairs = tokens[..place].iter().rev().zip(tokens.iter().rev());
            (place, pairs.take(4 * LONGEST).take_while(|(a, b)| a == b).count())
        };
        let (place, len) = places.skip(1).take(TRIED).map(matched).max_by_key(|&(place, len)| (len, place))?;
        Some((place, len.min(LONGEST)))
    }

    /// The tokens that it expects, each with its chance once those before it have come.
    pub fn expected<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = (u32, f32)> + 'a {
        let (place, len) = self.guess.unwrap_or((tokens.len(), 0));
        // A match that reaches the end is a loop.
        let ahead = tokens[place..].iter().cycle().take_while(|token| !is_image(token));
        ahead.zip(len..).map(|(&token, len)| (token, self.chances[len.min(LONGEST)]))
    }
}
