//! Runs the tools that a model calls until it answers in words: `cargo run --release --example tool_loop [MODEL]`.

use serde_json::json;
use tallow::{Chat, Event, Message, Model, Options, Prompt, Request, Sampling, Tool, ToolCall, ToolChoice};

const MAX_TURNS: usize = 4;

fn main() -> tallow::Result<()> {
    run(&std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into())).map(drop)
}

/// Returns the whole conversation.
pub(crate) fn run(model: &str) -> tallow::Result<Vec<Message>> {
    let model = Model::load(model, Options::default())?;
    let city = json!({ "enum": ["Oslo", "Cairo"] });
    let parameters = json!({ "type": "object", "properties": { "city": city }, "required": ["city"], "additionalProperties": false });
    let mut chat = Chat::new([Message::user("How warm is it in Oslo?")]);
    chat.tools = vec![Tool::new("temperature", "Gives a city's temperature.", parameters)];
    // A small model might not think of the tool, so its first turn must call it.
    chat.tool_choice = ToolChoice::Required;
    chat.parallel_calls = false;

    for _ in 0..MAX_TURNS {
        let turn = next_turn(&model, &chat)?;
        let results = Vec::from_iter(turn.calls.iter().map(|call| Message::tool(&call.id, run_tool(call))));
        println!("{}", turn.content);
        chat.messages.push(turn);
        if results.is_empty() {
            break;
        }
        chat.messages.extend(results);
        chat.tool_choice = ToolChoice::Auto;
    }
    Ok(chat.messages)
}

/// Each request has the whole chat, and the prefix cache spares it what the last one computed.
fn next_turn(model: &Model, chat: &Chat) -> tallow::Result<Message> {
    let mut request = Request::new(Prompt::Chat(chat.clone()));
    request.sampling = Sampling::greedy();
    request.max_tokens = Some(200);
    let mut turn = Message::assistant("");
    for event in model.generate(request)? {
        if let Event::Token(token) = event? {
            turn.content += &token.text;
            turn.reasoning += &token.reasoning;
            turn.calls.extend(token.calls);
        }
    }
    Ok(turn)
}

fn run_tool(call: &ToolCall) -> &'static str {
    println!("{}({})", call.name, call.arguments);
    match call.arguments["city"].as_str() {
        Some("Oslo") => "4 °C",
        Some("Cairo") => "27 °C",
        _ => "That city is unknown.",
    }
}
