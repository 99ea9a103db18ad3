//! The fields with which OpenAI's routes take a budget for reasoning. OpenAI itself has none.

use serde::Deserialize;
use serde_json::Value;
use tallow::Request;

/// They may have any type, because release 0.1.0 ignored them.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BudgetFields {
    /// These three are llama-server's.
    reasoning_budget_tokens: Value,
    thinking_budget_tokens: Value,
    reasoning_budget_message: Value,
    /// vLLM's.
    thinking_token_budget: Value,
    /// OpenRouter's has `max_tokens`.
    reasoning: Value,
}

impl BudgetFields {
    pub fn apply(&self, request: &mut Request) {
        let given = [
            &self.reasoning_budget_tokens,
            &self.thinking_budget_tokens,
            &self.thinking_token_budget,
            &self.reasoning["max_tokens"],
        ];
        if let Some(tokens) = given.into_iter().find_map(Value::as_u64) {
            request.reasoning_budget = Some(tokens as usize);
        }
        if let Some(message) = self.reasoning_budget_message.as_str() {
            request.reasoning_budget_message = message.to_owned();
        }
    }
}
