//! Formats, tool calls and reasoning, on a random model that only its grammar keeps in shape.

use serde_json::{Value, json};
use tallow::{Chat, Finish, Format, Message, Model, Prompt, Request, Tool, ToolChoice};
use tallow_tests::fixtures::{self, Recipe, TEMPLATE};
use tallow_tests::library::{answer, finish, load};
use tallow_tests::server::Server;
use tallow_tests::{items, joined, with};
use tempfile::TempDir;

/// These end something that would otherwise go on. All but the first are control tokens.
const FIRST_MARKERS: [&str; 4] = ["\n</parameter>\n", "<|\"|>", "</think>", "</arg_value>"];

/// What in a template tells each family's spelling of calls.
fn signs() -> impl Iterator<Item = String> {
    tallow::CALL_FORMATS.iter().map(|format| format.signs.join(" "))
}

fn with_markers() -> TempDir {
    let mut markers = Vec::from(FIRST_MARKERS);
    for marker in tallow::CALL_FORMATS.iter().flat_map(|format| format.markers()) {
        // These stay text, as they are in some real vocabularies.
        if !markers.contains(&marker) && !["<tool_call>", "</tool_call>", "<function="].contains(&marker) {
            markers.push(marker);
        }
    }
    // With this in the vocabulary, `<|end|>` does not end the turn.
    markers.push("<|return|>");
    let mut recipe = Recipe::of("llama-1");
    let folder = TempDir::new().unwrap();
    recipe.resize([(320, 320 + markers.len())]);
    recipe.config["vocab_size"] = (320 + markers.len()).into();
    recipe.write(folder.path(), 1);
    let mut tokenizer: Value = fixtures::read("tiny/tokenizer.json");
    let added = (320..).zip(markers).map(|(id, content)| json!({"id": id, "content": content, "special": id > 320}));
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(added);
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

/// A template that lists tools, and has the sign of a family.
fn template(sign: &str) -> String {
    format!("{{# tool_calls {sign} #}}{{{{ tools | tojson }}}}{TEMPLATE}")
}

fn schema() -> Value {
    let point = json!({"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": false});
    let unit = json!({"anyOf": [{"type": "string", "enum": ["C"]}, {"const": "F"}]});
    json!({
        "type": "object", "$defs": {"point": point}, "required": ["unit", "at"], "additionalProperties": false,
        "properties": {"fast": {"type": ["boolean", "null"]}, "unit": unit, "at": {"$ref": "#/$defs/point"}},
    })
}

#[track_caller]
fn assert_fits(value: &Value) {
    let known = value.as_object().unwrap().keys().all(|key| ["fast", "unit", "at", "note"].contains(&&**key));
    let required =
        [json!("C"), json!("F")].contains(&value["unit"]) && [json!({"x": 1}), json!({"x": 2})].contains(&value["at"]);
    assert!(known && required && (value["fast"].is_boolean() || value["fast"].is_null()), "{value}");
}

fn sampled(prompt: Prompt, seed: u64) -> Request {
    let mut request = Request::new(prompt);
    (request.sampling.temperature, request.sampling.seed, request.max_tokens) = (Some(1.0), Some(seed), Some(3000));

    request
}

#[test]
fn a_forced_call_fits_its_tool_in_every_familys_spelling() {
    let folder = with_markers();
    for sign in &Vec::from_iter(signs()) {
        let model = load(&folder, |options| options.chat_template = Some(template(sign)));
        let mut chat = Chat::new([Message::user("Hi")]);
        let mut schema = schema();
        schema["properties"]["note"] = json!({"type": "string"});
        chat.tools = ["a", "b"].map(|name| Tool::new(name, "", schema.clone())).into();
        for seed in 0..12 {
            chat.tool_choice = if seed % 2 == 0 { ToolChoice::Required } else { ToolChoice::Named(vec!["b".into()]) };
            chat.parallel_calls = seed % 3 > 0;
            let mut request = sampled(Prompt::Chat(chat.clone()), seed);
            // The end of a turn, a quotation mark, and the other ends of a string.
            request.sampling.logit_bias = [2, 4, 320, 321, 323].map(|id| (id, 5.0)).into();
            request.reasoning_budget = Some(3);
            let (tokens, summary) = answer(&model, request);
            let calls = Vec::from_iter(tokens.iter().flat_map(|token| &token.calls));
            let text = String::from_iter(tokens.iter().map(|token| &*token.text));
            assert_eq!((summary.finish, &*text), (Finish::ToolCalls, ""), "{sign}, seed {seed}");
            assert!(calls.len() == 1 || chat.parallel_calls && seed % 2 == 0, "{sign}, seed {seed}");
            assert!(calls.iter().all(|call| call.name == "b" || seed % 2 == 0 && call.name == "a"), "{sign}");
            calls.iter().for_each(|call| assert_fits(&call.arguments));
        }
    }
}

#[test]
fn a_choice_that_names_a_tool_means_one_call_in_every_dialect_and_spelling() {
    let folder = with_markers();
    let parameters = json!({"type": "object", "properties": {}});
    let function = json!({"name": "f", "parameters": parameters});
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let chat = json!({"messages": messages, "max_tokens": 300, "tools": [{"type": "function", "function": function}]});
    let named_chat = with(&chat, json!({"tool_choice": {"type": "function", "function": {"name": "f"}}}));
    let responses = json!({
        "input": "Hi", "max_output_tokens": 300, "tools": [with(&function, json!({"type": "function"}))],
        "tool_choice": {"type": "function", "name": "f"},
    });
    let anthropic = json!({
        "model": "m", "messages": messages, "max_tokens": 300, "tools": [{"name": "f", "input_schema": parameters}],
        "tool_choice": {"type": "tool", "name": "f"},
    });
    let gemini = json!({
        "contents": {"parts": {"text": "Hi"}}, "generationConfig": {"maxOutputTokens": 300},
        "tools": [{"functionDeclarations": [function]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f"]}},
    });
    let requests = [
        ("/v1/chat/completions", named_chat, "/choices/0/message/tool_calls", "/function/name"),
        ("/v1/responses", responses, "/output", "/name"),
        ("/v1/messages", anthropic, "/content", "/name"),
        (GEMINI, gemini, "/candidates/0/content/parts", "/functionCall/name"),
    ];
    for sign in &Vec::from_iter(signs()) {
        let file = folder.path().join("template");
        std::fs::write(&file, template(sign)).unwrap();
        // This model ends its turn only where the grammar leaves it nothing else.
        let flags = ["--alias", "m", "--seed", "1", "-l", "2-100", "--chat-template-file", file.to_str().unwrap()];
        let server = Server::start(folder.path(), &flags);
        for (path, body, list, name) in &requests {
            let reply = server.ok(path, body);
            let parts = reply.pointer(list).map_or(&[][..], items);
            assert!(parts.len() == 1 && parts[0].pointer(name) == Some(&json!("f")), "{sign} {path}: {reply}");
        }
        if sign == "<tool_call>" {
            let reply = server.ok("/v1/chat/completions", &with(&chat, json!({"tool_choice": "required"})));
            assert!(items(&reply["choices"][0]["message"]["tool_calls"]).len() > 1, "{reply}");
        }
    }
}

#[test]
fn a_model_whose_calls_are_bare_json_can_still_answer_in_the_format() {
    let folder = with_markers();
    let model = load(&folder, |options| options.chat_template = Some(template("ipython")));
    let mut chat = Chat::new([Message::user("Hi")]);
    chat.tools = vec![Tool::new("f", "", Value::Null)];
    let mut texts = Vec::from_iter((0..30).map(|seed| {
        let mut request = sampled(Prompt::Chat(chat.clone()), seed);
        request.format = Some(Format::Json(json!({"const": {"x": 1}})));
        model.generate(request).unwrap().text().unwrap().replace(' ', "")
    }));
    texts.sort();
    texts.dedup();
    // A call leaves no text.
    assert_eq!(texts, ["", r#"{"x":1}"#]);
}

#[test]
fn a_grammar_that_takes_ever_longer_fails_its_own_stream_and_no_other() {
    let model = load(fixtures::model("llama-1"), |_| ());
    let endless = |grammar: &str| {
        let mut request = sampled(Prompt::Text("Hi".into()), 0);
        (request.format, request.ignore_eos) = (Some(Format::Grammar(grammar.into())), true);
        request.max_tokens = Some(600);
        model.generate(request).unwrap()
    };
    let ambiguous = endless(r#"root ::= root root | "a" | "b""#);
    // The same language, which costs the same for each token.
    let neighbour = endless(r#"root ::= root ("a" | "b") | "a" | "b""#);
    let error = ambiguous.text().unwrap_err();
    assert!(matches!(error, tallow::Error::Invalid(_)) && error.to_string().contains("takes too long"), "{error}");
    let (tokens, summary) = finish(neighbour);
    assert_eq!((tokens.len(), summary.finish), (600, Finish::Length));
}

fn in_grammar(model: &Model, grammar: &str, seed: u64) -> tallow::Result<String> {
    let mut request = sampled(Prompt::Text("Hi".into()), seed);
    request.format = Some(Format::Grammar(grammar.into()));
    model.generate(request)?.text()
}

#[test]
fn gbnf_holds_and_a_broken_grammar_is_named() {
    let model = load(fixtures::model("llama-1"), |_| ());
    let grammar = "\u{feff}root ::= ( # nested\r\n \"(\" root \")\" | my-word )\r\nmy-word ::= [a-c\\]-]{2,3} (\"\\u00e9/\" | ) [^\\x00-\\x2f\\x32-\\U0010FFFF]";
    let answers = Vec::from_iter((0..60).map(|seed| in_grammar(&model, grammar, seed).unwrap()));
    for text in &answers {
        let word = text.trim_matches(['(', ')']);
        let depth = text.matches('(').count();
        let letters = word.strip_suffix(['0', '1']).unwrap().trim_end_matches("é/");
        assert!((2..=3).contains(&letters.len()) && letters.chars().all(|c| "abc]-".contains(c)), "{text}");
        assert_eq!(*text, format!("{}{word}{}", "(".repeat(depth), ")".repeat(depth)));
    }
    assert!(["(", "é/", "]"].iter().all(|part| answers.iter().any(|text| text.contains(part))), "{answers:?}");
    let chain =
        String::from_iter((0..20_000).map(|index| format!("r{index} ::= \"a\" r{}\n", index + 1))) + "root ::= r0 x";
    for (grammar, words) in [
        ("a ::= \"a\"", "no rule root"),
        ("root ::= \"a", "inside a string"),
        ("root ::= (", "cannot be enforced"),
        (&chain, "no rule"),
    ] {
        let error = in_grammar(&model, grammar, 0).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

/// `tests/clients/test_schemas.py` goes on from here, with random schemas and a validator.
#[test]
fn a_schema_holds_at_its_edges_or_is_refused() {
    let model = load(fixtures::model("llama-1"), |_| ());
    let zero = model.tokenizer().tokenize("0", false, false)[0];
    let answer_to = |schema: Value| {
        let mut request = sampled(Prompt::Text("Hi".into()), 0);
        request.format = Some(Format::Json(schema));
        // This model ends its turn as soon as it may, and until then writes zeros.
        request.sampling.logit_bias = vec![(2, 200.0), (zero, 100.0)];
        model.generate(request)?.text()
    };
    let small = answer_to(json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5})).unwrap();
    assert!(small.parse::<f64>().is_ok_and(|number| 0.0 < number && number <= 0.5), "{small}");
    assert_eq!(answer_to(json!({"const": 1234567890123456789u64})).unwrap(), "1234567890123456789");
    let error = answer_to(json!({"type": "object", "minProperties": 2, "additionalProperties": false})).unwrap_err();
    assert!(error.to_string().contains("no value fits"), "{error}");
}

/// A model that writes this character whenever it may, and otherwise ends its turn if it may.
fn repeating(model: &Model, character: &str, schema: Value) -> Request {
    let mut request = sampled(Prompt::Text("Hi".into()), 0);
    request.format = Some(Format::Json(schema));
    request.sampling.logit_bias = vec![(2, 100.0), (model.tokenizer().tokenize(character, false, false)[0], 200.0)];
    request
}

#[test]
fn a_model_that_repeats_a_digit_comes_to_the_end_of_its_number() {
    let model = load(fixtures::model("llama-1"), |_| ());
    for schema in [json!({"type": "integer"}), json!({"type": "number"}), json!({"type": "integer", "minimum": 5})] {
        assert_eq!(model.generate(repeating(&model, "1", schema)).unwrap().text().unwrap(), "1".repeat(20));
    }
}

#[test]
fn what_no_grammar_can_enforce_is_named_and_checked_in_the_finished_answer() {
    let model = load(fixtures::model("llama-1"), |_| ());
    let pair = |items| json!({"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2, "uniqueItems": true, "title": 5});
    let ask = |schema| repeating(&model, "1", json!({"$ref": "#/$defs/a~1b", "$defs": {"a/b": schema}}));
    let fitting = model.generate(ask(pair(json!([{"const": 1}, {"const": 2}])))).unwrap();
    assert_eq!(fitting.unenforced(), ["the keyword uniqueItems at #/$defs/a~1b"]);
    assert_eq!(fitting.text().unwrap().replace(' ', ""), "[1,2]");

    let mut twice = ask(pair(json!([{"const": 1}, {"const": 1}])));
    assert!(matches!(model.generate(twice.clone()).unwrap().text(), Err(tallow::Error::BrokeSchema(_))));
    twice.strict_format = true;
    assert!(model.generate(twice).unwrap_err().to_string().contains("uniqueItems at #/$defs/a~1b"));

    let repeated = ask(json!({"type": "string", "enum": ["ab"], "pattern": r"^(.)\1$"}));
    assert!(matches!(model.generate(repeated).unwrap().text(), Err(tallow::Error::BrokeSchema(_))));
}

#[test]
fn a_schema_whose_references_double_at_each_level_is_checked_in_no_time() {
    let model = load(fixtures::model("llama-1"), |_| ());
    let mut schema = json!({"const": 1, "if": true, "then": {"$ref": "#/$defs/0"}, "$defs": {"60": {"const": 2}}});
    for level in 0..60 {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1)});
        schema["$defs"][level.to_string()] =
            json!({"anyOf": [with(&next, json!({"minimum": 0})), with(&next, json!({"maximum": 9}))]});
    }
    let error = model.generate(repeating(&model, "1", schema)).unwrap().text().unwrap_err().to_string();
    assert!(error.contains("breaks the keyword if at #"), "{error}");
}

const GEMINI: &str = "/v1beta/models/m:generateContent";

#[test]
fn every_dialects_format_holds_or_names_what_it_leaves_out() {
    let server = Server::start(fixtures::model("llama-1"), &["--alias", "m"]);
    let chat = json!({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": false});
    let gemini = |key: &str, schema| json!({"contents": {"parts": {"text": "Hi"}}, "generationConfig": {"responseMimeType": "application/json", key: schema}});
    let requests = |schema: Value| {
        let typed = json!({"type": "json_schema", "schema": schema});
        [
            (
                "/v1/chat/completions",
                with(&chat, json!({"response_format": {"type": "json_schema", "json_schema": typed}})),
                "/choices/0/message/content",
            ),
            ("/v1/responses", json!({"input": "Hi", "text": {"format": typed}}), "/output/0/content/0/text"),
            ("/v1/messages", with(&chat, json!({"output_config": {"format": typed}})), "/content/0/text"),
            ("/api/chat", with(&chat, json!({"format": schema})), "/message/content"),
            ("/completion", json!({"prompt": "Hi", "json_schema": schema}), "/content"),
            (GEMINI, gemini("responseJsonSchema", schema), "/candidates/0/content/parts/0/text"),
        ]
    };
    let googles = json!({"type": "OBJECT", "required": ["unit", "at"], "additional_properties": false, "property_ordering": ["at"], "properties": {
        "unit": {"type": "STRING", "format": "enum", "enum": ["C", "F"]}, "fast": {"type": "BOOLEAN", "nullable": true}, "at": schema()["$defs"]["point"],
    }});
    let googles = (GEMINI, gemini("responseSchema", googles), "/candidates/0/content/parts/0/text");
    for (path, body, pointer) in requests(schema()).into_iter().chain([googles]) {
        assert_fits(&serde_json::from_str(&joined(&[server.ok(path, &body)], pointer)).unwrap());
    }
    let set = json!({"type": "array", "maxItems": 1, "items": {"const": 1}, "uniqueItems": true});
    for (path, body, _) in requests(set.clone()) {
        let reply = server.post(path, &body);
        reply.json(200);
        assert_eq!(reply.headers["x-tallow-unenforced"], "the keyword uniqueItems at #", "{path}");
    }
    let strict = json!({"type": "json_schema", "schema": set, "strict": true});
    let tool = json!({"name": "f", "parameters": {"properties": {"x": set}}, "strict": true});
    for (path, body) in [
        (
            "/v1/chat/completions",
            with(&chat, json!({"response_format": {"type": "json_schema", "json_schema": strict}})),
        ),
        ("/v1/chat/completions", with(&chat, json!({"tools": [{"function": tool}], "tool_choice": "required"}))),
        ("/v1/responses", json!({"input": "Hi", "text": {"format": strict}})),
    ] {
        assert!(server.post(path, &body).json(400).to_string().contains("uniqueItems at #"), "{body}");
    }
}

/// The answer of a model that is made to say exactly `text`, which it may reason in.
fn recite(model: &Model, text: &str, change: impl FnOnce(&mut Request)) -> (String, String, Finish) {
    let mut request = sampled(Prompt::Chat(Chat::new([Message::user("Hi")])), 0);
    request.format = Some(Format::Grammar(format!("root ::= {}", json!(text))));
    change(&mut request);
    let (tokens, summary) = answer(model, request);
    let all = |part: fn(&tallow::Token) -> &str| String::from_iter(tokens.iter().map(part));
    (all(|token| &token.reasoning), all(|token| &token.text), summary.finish)
}

#[test]
fn a_stop_string_does_not_fire_inside_reasoning() {
    let folder = with_markers();
    let model = load(&folder, |options| options.chat_template = Some(format!("{TEMPLATE}<think>")));
    let outcome = recite(&model, "Seven. Task: next", |request| {
        request.stop = vec!["Task:".into()];
        // A spent budget is what makes the model think this, and the format has to allow for that.
        request.reasoning_budget = Some(0);
        request.reasoning_budget_message = "The Task: is a sum.".into();
        request.sampling.logit_bias = vec![(model.tokenizer().tokenize("\n", false, false)[0], -100.0)];
    });
    assert_eq!(outcome, ("The Task: is a sum.".into(), "Seven. ".into(), Finish::Stop("Task:".into())));
}

#[test]
fn a_budget_that_runs_out_inside_a_character_still_closes_the_reasoning() {
    let model = load(fixtures::model("llama-1"), |options| options.chat_template = Some(format!("{TEMPLATE}<think>")));
    let first_byte = model.tokenizer().tokenize("中", false, false)[0];
    let (_, text, finish) = recite(&model, "Seven.", |request| {
        request.reasoning_budget = Some(1);
        request.max_tokens = Some(40);
        request.sampling.logit_bias = vec![(first_byte, 100.0)];
    });
    assert_eq!((&*text, finish), ("Seven.", Finish::EndOfTurn));
}

#[test]
fn harmony_reasons_in_one_channel_and_answers_in_another() {
    let folder = with_markers();
    let model = load(&folder, |options| options.chat_template = Some(template("<|channel|> <|message|>")));
    let outcomes = Vec::from_iter((0..8).map(|seed| {
        recite(&model, "Seven.", |request| {
            request.sampling.seed = Some(seed);
            request.reasoning_budget = Some(0);
            request.reasoning_budget_message = "Hm.".into();
        })
    }));
    assert!(
        outcomes.iter().all(|(reasoning, text, _)| ["", "Hm."].contains(&&**reasoning) && text == "Seven."),
        "{outcomes:?}"
    );
    assert!(outcomes.iter().any(|(reasoning, ..)| reasoning == "Hm."), "{outcomes:?}");
}

#[test]
fn each_dialects_thinking_budget_closes_the_reasoning() {
    let folder = with_markers();
    let letter = load(&folder, |_| ()).tokenizer().tokenize("a", false, false)[0];
    let template = format!("{TEMPLATE}<think>");
    let flags = ["--alias", "m", "-n", "20", "--chat-template", &template, "-l", &format!("{letter}+100")];
    let server = Server::start(folder.path(), &flags);
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let thinking = json!({"thinkingConfig": {"thinkingBudget": 3, "includeThoughts": true}});
    for (path, body, pointer) in [
        (
            "/v1/messages",
            with(&chat, json!({"thinking": {"type": "enabled", "budget_tokens": 3}})),
            "/content/0/thinking",
        ),
        (
            GEMINI,
            json!({"contents": {"parts": {"text": "Hi"}}, "generationConfig": thinking}),
            "/candidates/0/content/parts/0/text",
        ),
        (
            "/v1/chat/completions",
            with(&chat, json!({"thinking_token_budget": 3})),
            "/choices/0/message/reasoning_content",
        ),
        ("/v1/responses", json!({"input": "Hi", "reasoning": {"max_tokens": 3}}), "/output/0/content/0/text"),
    ] {
        assert_eq!(joined(&[server.ok(path, &body)], pointer), "aaa", "{path}");
    }
}

fn thinking_server(folder: &TempDir) -> Server {
    let file = folder.path().join("template");
    let opener =
        "{{ reasoning_effort }}{% if enable_thinking is not false %}<think>\n{% else %}<think></think>{% endif %}";
    std::fs::write(&file, template("<tool_call>") + opener).unwrap();
    let flags = ["--alias", "m", "--temp", "1", "--seed", "1", "--chat-template-file", file.to_str().unwrap()];
    Server::start(folder.path(), &[&flags, &["-l", "322+3"][..]].concat())
}

#[test]
fn reasoning_and_a_call_have_their_own_fields_in_every_dialect_whole_and_streamed() {
    let folder = with_markers();
    let server = thinking_server(&folder);
    let function = json!({"name": "f", "parameters": schema()});
    let chat = json!({"model": "m", "messages": [{"role": "user", "content": "Hi"}]});
    let both =
        |path, body: Value| (server.ok(path, &body), server.post(path, &with(&body, json!({"stream": true}))).events());

    let tools = json!([{"type": "function", "function": function}]);
    let (whole, chunks) = both(
        "/v1/chat/completions",
        with(&chat, json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false})),
    );
    let message = &whole["choices"][0]["message"];
    let finish = &whole["choices"][0]["finish_reason"];
    let [thought, arguments] = [&message["reasoning_content"], &message["tool_calls"][0]["function"]["arguments"]]
        .map(|text| text.as_str().unwrap());
    let object: Value = serde_json::from_str(arguments).unwrap();
    assert_fits(&object);
    assert!(!thought.is_empty() && message["content"].is_null() && finish == "tool_calls");
    let streamed = ["reasoning_content", "tool_calls/0/function/arguments"]
        .map(|field| joined(&chunks, &format!("/choices/0/delta/{field}")));
    assert_eq!(streamed, [thought, arguments]);

    let tools = json!([with(&function, json!({"type": "function"})), {"type": "web_search"}]);
    let (whole, events) = both(
        "/v1/responses",
        json!({"input": "Hi", "tools": tools, "tool_choice": "required", "parallel_tool_calls": false}),
    );
    for output in [&whole["output"], &events.last().unwrap()["response"]["output"]] {
        assert_eq!(
            [&output[0]["content"][0]["text"], &output[1]["arguments"], &output[1]["type"]],
            [thought, arguments, "function_call"]
        );
    }
    assert_eq!(joined(&events, "/delta"), [thought, arguments].concat());

    let tools = json!([{"name": "f", "input_schema": schema()}]);
    let choice = json!({"type": "any", "disable_parallel_tool_use": true});
    let (whole, events) = both("/v1/messages", with(&chat, json!({"tools": tools, "tool_choice": choice})));
    assert_eq!(
        [&whole["content"][0]["thinking"], &whole["content"][1]["input"], &whole["stop_reason"]],
        [&json!(thought), &object, &json!("tool_use")]
    );
    assert_eq!(["/delta/thinking", "/delta/partial_json"].map(|field| joined(&events, field)), [thought, arguments]);

    let body = json!({
        "contents": {"parts": {"text": "Hi"}}, "tools": [{"functionDeclarations": [{"name": "f", "parametersJsonSchema": schema()}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}}, "generationConfig": {"thinkingConfig": {"includeThoughts": true}, "maxOutputTokens": 600},
    });
    let parts = &server.ok(GEMINI, &body)["candidates"][0]["content"]["parts"];
    assert!(
        parts[0] == json!({"text": thought, "thought": true})
            && items(parts).iter().any(|part| part["functionCall"]["args"] == object)
    );

    let body = with(&chat, json!({"format": schema()}));
    let whole = server.ok("/api/chat", &with(&body, json!({"stream": false})));
    let lines = server.post("/api/chat", &body).lines();
    assert_eq!(whole["message"]["thinking"], joined(&lines, "/message/thinking"));
    assert_fits(&serde_json::from_str(&joined(&lines, "/message/content")).unwrap());
    assert!(
        server.ok("/api/chat", &with(&body, json!({"stream": false, "think": false})))["message"]["thinking"].is_null()
    );
    for (fields, end) in [
        (json!({"reasoning_effort": "low"}), "low<think>\n"),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), "</think>"),
    ] {
        assert!(server.ok("/apply-template", &with(&chat, fields))["prompt"].as_str().unwrap().ends_with(end));
    }
}

#[test]
fn responses_round_trips_a_custom_tool_inside_a_namespace() {
    let folder = with_markers();
    let server = Server::start(folder.path(), &["--temp", "1", "--seed", "1"]);
    let tools = json!([{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]);
    let ask = json!({"input": "Hi", "tools": tools, "tool_choice": "required", "parallel_tool_calls": false});
    let first = server.ok("/v1/responses", &ask);
    let call = &first["output"][0];
    assert!(
        call["input"].is_string()
            && [&call["type"], &call["namespace"], &call["name"]] == ["custom_tool_call", "files", "patch"]
    );
    let result = json!({"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "x".repeat(500)});
    let input = json!([{"role": "user", "content": "Hi"}, call, result]);
    let second = server.ok("/v1/responses", &with(&ask, json!({"input": input, "max_output_tokens": 1})));
    assert!(
        second["usage"]["input_tokens"].as_u64() > first["usage"]["input_tokens"].as_u64().map(|tokens| tokens + 500)
    );
    let unknown = with(&ask, json!({"tool_choice": {"type": "function", "name": "nope"}}));
    assert!(server.post("/v1/responses", &unknown).json(400).to_string().contains("nope"));
}

#[test]
fn the_length_of_a_string_without_quotes_is_enforced_wherever_it_is_declared() {
    let folder = with_markers();
    for sign in ["<function=", "<|tool_call>", "<arg_key>"] {
        let model = load(&folder, |options| options.chat_template = Some(template(sign)));
        for beside in
            [json!({"type": "string"}), json!({"anyOf": [{"type": "string"}]}), json!({"$ref": "#/$defs/text"})]
        {
            let mut chat = Chat::new([Message::user("Hi")]);
            let mut schema = schema();
            schema["$defs"]["text"] = json!({"type": "string"});
            schema["properties"]["note"] = with(&beside, json!({"minLength": 2, "maxLength": 3}));
            schema["required"] = json!(["note"]);
            (chat.tools, chat.parallel_calls) = (vec![Tool::new("a", "", schema)], false);
            // Beside a format, the model may call or answer.
            let calls = Vec::from_iter((0..10).flat_map(|seed| {
                let mut request = sampled(Prompt::Chat(chat.clone()), seed);
                request.format = Some(Format::Json(json!({"const": 0})));
                answer(&model, request).0.into_iter().flat_map(|token| token.calls)
            }));
            let fits =
                |call: &tallow::ToolCall| (2..=3).contains(&call.arguments["note"].as_str().unwrap().chars().count());
            assert!(!calls.is_empty() && calls.iter().all(fits), "{sign} {beside}: {calls:?}");
        }
    }
}

#[test]
fn a_forced_call_keeps_the_types_of_referred_and_deeply_nested_arguments() {
    let folder = with_markers();
    let object = |field: Value| json!({"type": "object", "properties": {"x": field}, "required": ["x"]});
    let nested = (0..5).fold(json!({"const": 1}), |inner, _| json!({"anyOf": [object(inner)]}));
    for sign in ["<function=", "<|tool_call>"] {
        let model = load(&folder, |options| options.chat_template = Some(template(sign)));
        for (field, pointer, expected) in [
            (json!({"const": "1"}), "/x", json!("1")),
            (json!({"$ref": "#/$defs/zip"}), "/x", json!("12345")),
            (nested.clone(), "/x/x/x/x/x/x", json!(1)),
        ] {
            let mut chat = Chat::new([Message::user("Hi")]);
            let definitions = json!({"$defs": {"zip": {"enum": ["12345"]}}});
            chat.tools = vec![Tool::new("a", "", with(&object(field), definitions))];
            (chat.tool_choice, chat.parallel_calls) = (ToolChoice::Required, false);
            let mut request = sampled(Prompt::Chat(chat), 1);
            // A closing brace, so that an object which may have more fields ends.
            request.sampling.logit_bias = vec![(model.tokenizer().tokenize("}", false, false)[0], 20.0)];
            let calls = Vec::from_iter(answer(&model, request).0.into_iter().flat_map(|token| token.calls));
            assert_eq!(calls[0].arguments.pointer(pointer), Some(&expected), "{sign}");
        }
    }
}

#[test]
fn ollama_round_trips_a_call() {
    let folder = with_markers();
    let server = thinking_server(&folder);
    let user = json!({"role": "user", "content": "Hi"});
    let tool = json!({"name": "f", "parameters": schema()});
    // Ollama cannot force a call, but beside a format the only other answer is that.
    let ask = |messages: Value, seed: u64| {
        let tools = json!([{"type": "function", "function": tool}]);
        let body = json!({"model": "m", "messages": messages, "tools": tools, "format": {"const": 0}});
        server.ok("/api/chat", &with(&body, json!({"think": false, "stream": false, "options": {"seed": seed}})))
    };
    let first = (0..40).map(|seed| ask(json!([user]), seed)).find(|reply| reply["message"]["tool_calls"].is_array());
    let first = first.expect("some seed calls the tool");
    let function = &first["message"]["tool_calls"][0]["function"];
    assert!(function["name"] == "f" && function["index"] == 0, "{first}");
    assert_fits(&function["arguments"]);
    let second =
        ask(json!([user, first["message"], {"role": "tool", "tool_name": "f", "content": "x".repeat(500)}]), 0);
    assert!(second["prompt_eval_count"].as_u64() > first["prompt_eval_count"].as_u64().map(|tokens| tokens + 500));
}

#[test]
fn a_tool_whose_references_circle_or_whose_choices_multiply_takes_any_arguments_unless_it_is_strict() {
    // It lists only the tools' descriptions, so that the prompt is short.
    let folder = with_markers();
    let listing =
        template("<function=").replace("tools | tojson", "tools | map(attribute='function.description') | list");
    let model = load(&folder, |options| options.chat_template = Some(listing));
    let own = json!({"$ref": "#/$defs/x"});
    let either = json!({"anyOf": [{"minimum": 0}, {"maximum": 9}]});
    for (definition, words) in
        [(json!({"anyOf": [own]}), "in a circle"), (json!({"allOf": vec![either; 40]}), "this large")]
    {
        let mut chat = Chat::new([Message::user("Hi")]);
        let schema = json!({"properties": {"x": own}, "$defs": {"x": definition}});
        (chat.tools, chat.tool_choice) = (vec![Tool::new("a", "", schema)], ToolChoice::Required);
        let stream = model.generate(Request::new(Prompt::Chat(chat.clone()))).unwrap();
        assert!(stream.unenforced()[0].contains(words), "{:?}", stream.unenforced());
        chat.tools[0].strict = true;
        let error = model.generate(Request::new(Prompt::Chat(chat))).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}
