//! vLLM's `return_token_ids`, with which a trainer gets the very tokens of a rollout and need not tokenize its text again.

use tallow::{Stream, Token};

use crate::api::failure::Failure;
use crate::api::generation::{Answer, Generation};
use crate::api::memory::Hold;

/// The ids of a request's prompts, kept for its response.
pub struct PromptIds {
    prompts: Vec<Vec<u32>>,
    choices_per_prompt: usize,
    _hold: Hold,
}

impl PromptIds {
    /// None unless the request `asked` for ids.
    pub fn keep(
        asked: Option<bool>,
        generation: &Generation,
        choices_per_prompt: usize,
    ) -> Result<Option<PromptIds>, Failure> {
        if asked != Some(true) {
            return Ok(None);
        }
        let prompts = generation.streams().iter().step_by(choices_per_prompt).map(Stream::prompt);
        let mut hold = generation.account().hold();
        hold.grow(prompts.clone().map(size_of_val).sum())?;
        Ok(Some(PromptIds { prompts: prompts.map(<[u32]>::to_vec).collect(), choices_per_prompt, _hold: hold }))
    }

    pub fn of(&self, choice: usize) -> &[u32] {
        &self.prompts[choice / self.choices_per_prompt]
    }
}

pub fn ids_of(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

/// Leaves out the tokens of a prompt that was scored.
pub fn generated_ids(Answer { tokens, summary }: &Answer) -> Vec<u32> {
    ids_of(&tokens[tokens.len() - summary.generated_tokens..])
}
