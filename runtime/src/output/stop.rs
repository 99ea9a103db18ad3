//! Watches a stream of bytes for one stop string, in linear time (Knuth, Morris and Pratt).

#[derive(Clone)]
pub(super) struct Stop {
    pub text: String,
    /// How long a prefix of `text` the stream ends with.
    pub matched: usize,
    /// `borders[n]` is the length of the longest proper prefix of `text[..=n]` that also ends it. It grows only as
    /// far as a match has come, so a long stop string costs nothing up front.
    borders: Vec<usize>,
}

impl Stop {
    /// `text` must not be empty.
    pub fn new(text: String) -> Self {
        Self { text, matched: 0, borders: vec![0] }
    }

    /// Takes the next byte, and says whether it completes the string. No byte may follow one that does.
    pub fn advance(&mut self, byte: u8) -> bool {
        self.matched = self.step(self.matched, byte);
        let known = self.borders.len();
        if self.matched > known {
            self.borders.push(self.step(self.borders[known - 1], self.text.as_bytes()[known]));
        }
        self.matched == self.text.len()
    }

    fn step(&self, mut matched: usize, byte: u8) -> usize {
        let text = self.text.as_bytes();
        while matched > 0 && text[matched] != byte {
            matched = self.borders[matched - 1];
        }
        matched + usize::from(text[matched] == byte)
    }
}
