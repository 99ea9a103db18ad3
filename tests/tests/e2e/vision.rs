//! Images, with tiny random models. `smolvlm.rs` has the real one.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tallow::{Device, Image, Message, Prompt, Quant, Request};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, finish, load, prompt, request};
use tallow_tests::server::{Server, wait_until};
use tallow_tests::{items, with};

const RED: [u8; 3] = [255, 0, 0];
const GREEN: [u8; 3] = [0, 255, 0];
const BLUE: [u8; 3] = [0, 0, 255];

fn dot(colour: [u8; 3]) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    image::RgbImage::from_pixel(1, 1, colour.into()).write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

fn about(colours: &[[u8; 3]], before: &str) -> Request {
    let mut message = Message::user(before);
    let mut request = request(&[], 5);
    colours.iter().for_each(|&colour| message.push_image(Image::new(dot(colour)).unwrap()));
    message.content += "What colour?";
    request.prompt = Request::chat([message]).prompt;
    request
}

#[test]
fn tiny_vision_models_match_transformers_at_any_batch_size() {
    for name in fixtures::vision_names() {
        let mut recipe = Recipe::of(name);
        let published = tempfile::tempdir().unwrap();
        // Gemma's published files have older names than transformers' own modules.
        recipe.renamed = vec![
            ("model.language_model", "language_model.model"),
            ("model.vision_tower", "vision_tower.vision_model"),
            ("model.multi", "multi"),
        ];
        recipe.experts_transposed = true;
        recipe.write(published.path(), 2);
        for (device, batch_size, folder) in [
            (Device::Cpu, 512, fixtures::model(name)),
            (Device::Cpu, 5, published.path().into()),
            (Device::CandleCpu, 7, fixtures::model(name)),
        ] {
            let model = load(folder, |options| {
                (options.device, options.batch_size, options.quant) = (device, batch_size, Some(Quant::F32))
            });
            let distance = recipe.distance(&model).0;
            println!("{name} on {device}: {distance}");
            assert!(distance < 0.02, "{name} on {device} is {distance} away");
        }
    }
}

#[test]
fn each_image_equals_its_cold_run_alone_and_among_other_streams() {
    for name in fixtures::vision_names() {
        let asked = [about(&[RED], ""), about(&[BLUE], ""), about(&[BLUE, GREEN], ""), about(&[BLUE], "Other text. ")];
        let cold = asked.clone().map(|request| answer(&load(fixtures::model(name), |_| {}), request).0);
        assert!(cold[0] != cold[1] && cold[1] != cold[2]);
        let model = load(fixtures::model(name), |options| options.batch_size = 11);
        assert!(asked.clone().map(|request| answer(&model, request).0) == cold, "{name}, in turn");
        // The pool is starved, so streams are preempted too.
        let pool_bytes = 12 * model.plan().page_bytes;
        let model = load(fixtures::model(name), |options| {
            (options.batch_size, options.parallel, options.window, options.kv_memory) =
                (6, 8, Some(320), Some(pool_bytes));
        });
        let others = [1, 2, 3].map(|seed| model.generate(request(&prompt(seed, 70), 60)).unwrap());
        assert!(
            asked.map(|request| model.generate(request).unwrap()).map(|stream| finish(stream).0) == cold,
            "{name}, together"
        );
        drop(others);
    }
}

#[test]
fn an_image_is_encoded_once_whatever_text_surrounds_it_and_is_saved_with_its_slot() {
    for name in fixtures::vision_names() {
        let model = load(fixtures::model(name), |options| options.parallel = 1);
        let folder = tempfile::tempdir().unwrap();
        let (first, summary) = answer(&model, about(&[RED], ""));
        model.save_slot(0, folder.path().join("slot")).unwrap();
        answer(&model, about(&[RED], "Other text. "));
        // All of a dot's tiles are alike.
        assert_eq!((model.snapshot().encoded_tiles, model.snapshot().cached_tiles > 0), (1, true));
        let other = answer(&model, about(&[[254, 0, 0]], "")).1;
        assert!(model.snapshot().encoded_tiles == 2 && other.cached_tokens < 12, "{other:?}");

        let fresh = load(fixtures::model(name), |_| {});
        fresh.restore_slot(0, folder.path().join("slot")).unwrap();
        let (again, restored) = answer(&fresh, about(&[RED], ""));
        assert_eq!(
            (again == first, restored.cached_tokens + 1, fresh.snapshot().encoded_tiles),
            (true, summary.prompt_tokens, 0)
        );
    }
}

#[test]
fn a_slot_is_not_restored_where_pixels_are_normalized_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let model = load(fixtures::model("idefics3"), |_| {});
    let slot = folder.path().join("slot");
    let settings = folder.path().join("preprocessor_config.json");
    answer(&model, about(&[RED], ""));
    model.save_slot(0, &slot).unwrap();
    Recipe::of("idefics3").write(folder.path(), 1);
    load(&folder, |_| {}).restore_slot(0, &slot).unwrap();
    let own: Value = serde_json::from_slice(&std::fs::read(&settings).unwrap()).unwrap();
    std::fs::write(settings, with(&own, json!({"image_mean": [0.1, 0.2, 0.3]})).to_string()).unwrap();
    assert!(matches!(load(&folder, |_| {}).restore_slot(0, &slot), Err(tallow::Error::Corrupt(_))));
}

fn start(flags: &[&str]) -> Server {
    Server::start(
        fixtures::model("idefics3"),
        &[&["-a", "m", "--temp", "0", "--ignore-eos", "-n", "8"], flags].concat(),
    )
}

fn media(text: &str, images: &[&str]) -> Value {
    json!({"prompt": {"prompt_string": text, "multimodal_data": images}})
}

#[test]
fn cache_reuse_is_gated_on_content() {
    let server = start(&["--cache-reuse", "4", "-c", "2048", "-np", "1"]);
    let shifted = |body: Value| {
        let before = server.metric("tallow_shifted_tokens_total");
        server.ok("/completion", &with(&body, json!({"n_predict": 0})));
        server.metric("tallow_shifted_tokens_total") > before
    };
    let rest = " Alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu.";
    let png = BASE64_STANDARD.encode(dot(RED));
    let text = |text: String| json!({"prompt": text});
    assert_eq!([format!("REMOVE THIS PREFIX{rest}"), rest.into()].map(text).map(shifted), [false, true]);
    assert!(!shifted(media(&format!("{}<__media__>{rest}", &rest[11..]), &[&png])));
    assert!(!shifted(text(rest[23..].into())));
    assert_eq!(
        ["CUT this, and keep all of the rest.", " and keep all of the rest."].map(|one| shifted(text(one.into()))),
        [false, true]
    );
}

#[test]
fn every_dialect_and_the_command_line_see_the_same_image() {
    let server = start(&[]);
    let png = BASE64_STANDARD.encode(dot(GREEN));
    let raw = "<|im_start|>user\n<__media__>Hi<|im_end|>\n<|im_start|>assistant\n";
    let expected = server.ok("/completion", &media(raw, &[&png]))["content"].clone();
    assert_ne!(server.ok("/completion", &media(raw, &[&BASE64_STANDARD.encode(dot(RED))]))["content"], expected);
    let url = format!("data:image/jpeg;base64,{png}");
    let wrapped = format!("{}\r\n{}\n", &png[..40], &png[40..]);
    let turn = |image: Value, kind: &str| json!([{"role": "user", "content": [image, {"type": kind, "text": "Hi"}]}]);
    for (route, body, text) in [
        (
            "/v1/chat/completions",
            json!({"messages": turn(json!({"type": "image_url", "image_url": {"url": url}}), "text")}),
            "/choices/0/message/content",
        ),
        (
            "/v1/responses",
            json!({"input": turn(json!({"type": "input_image", "image_url": url}), "input_text")}),
            "/output/0/content/0/text",
        ),
        (
            "/v1/messages",
            json!({"messages": turn(json!({"type": "image", "source": {"type": "base64", "data": wrapped}}), "text")}),
            "/content/0/text",
        ),
        ("/api/chat", json!({"messages": [{"role": "user", "content": "Hi", "images": [url]}]}), "/message/content"),
        ("/api/generate", json!({"prompt": "Hi", "images": [png]}), "/response"),
        (
            "/v1beta/models/m:generateContent",
            json!({"contents": [{"parts": [{"inlineData": {"data": png}}, {"text": "Hi"}]}]}),
            "/candidates/0/content/parts/0/text",
        ),
    ] {
        assert_eq!(
            server.ok(route, &with(&body, json!({"model": "m", "stream": false}))).pointer(text),
            Some(&expected),
            "{route}"
        );
    }
    assert!(items(&server.ok("/api/show", &json!({"model": "m"}))["capabilities"]).contains(&json!("vision")));

    let file = tempfile::NamedTempFile::new().unwrap();
    let model = fixtures::model("idefics3");
    std::fs::write(&file, dot(GREEN)).unwrap();
    let line =
        ["run", model.to_str().unwrap(), "Hi", "--temp", "0", "-n", "8", "--image", file.path().to_str().unwrap()];
    assert_eq!(run(&line, "").success(), format!("{}\n", expected.as_str().unwrap()));
}

#[test]
fn merged_messages_keep_their_images_in_order_and_a_spelled_marker_stays_text() {
    let strict = "{% if messages | length > 1 %}{{ raise_exception('One') }}{% endif %}{% for part in messages[0].content %}\
                  {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}";
    let model = load(fixtures::model("idefics3"), |options| options.chat_template = Some(strict.into()));
    let images = [RED, BLUE].map(|colour| Image::new(dot(colour)).unwrap());
    let mut merged = request(&[], 3);
    let mut raw = request(&[], 3);
    let turn = |image: &Image| {
        let mut message = Message::user("a");
        message.push_image(image.clone());
        message
    };
    merged.prompt = Request::chat(images.iter().map(turn)).prompt;
    raw.prompt = Prompt::Media("a<__media__>\n\na<__media__>".into(), images.to_vec());
    assert!(answer(&model, merged).0 == answer(&model, raw).0);
    assert_eq!(answer(&model, about(&[RED], "<image>")).1.generated_tokens, 5);
    assert!(model.apply_template(&tallow::Chat::new([Message::user("Only text")])).unwrap().contains("Only text"));
}

#[test]
fn a_bad_image_is_a_400_that_names_the_cause() {
    let server = start(&["-c", "200"]);
    let png = BASE64_STANDARD.encode(dot(RED));
    for (text, images, words) in [
        ("<__media__>", &["bm8gcGljdHVyZQ=="][..], "not an image"),
        ("<__media__>", &[&png[..64]], "cut short"),
        ("<__media__>", &["%%%"], "base64"),
        ("<__media__>", &["http://127.0.0.1:1/a.png"], "Send the image's bytes"),
        ("<__media__>", &["/tmp/a.png"], "Send the image's bytes"),
        ("<__media__><__media__>", &[&png], "2 <__media__> markers but 1"),
        ("<__media__><__media__>", &[&png, &png], "window holds 200"),
    ] {
        let error = server.post("/completion", &media(text, images)).json(400).to_string();
        assert!(error.contains(words), "{error}");
    }
    server.ok("/completion", &media("<__media__>", &[&png]));
    let echoed = server.post("/v1/completions", &with(&media("<__media__>", &[&png]), json!({"echo": true})));
    assert!(echoed.json(400).to_string().contains("echo"));
    let blind = Server::start(fixtures::model("llama-1"), &["-a", "m"]);
    let chat = json!({"model": "m", "prompt": "Hi", "images": [png]});
    for reply in [blind.post("/completion", &media("<__media__>", &[&png])), blind.post("/api/generate", &chat)] {
        assert!(reply.json(400).to_string().contains("only text"));
    }
}

#[test]
fn a_hang_up_stops_the_encoder_and_other_streams_flow_meanwhile() {
    let server = start(&["-c", "400000"]);
    let images = Vec::from_iter((0..2000u32).map(|at| BASE64_STANDARD.encode(dot([at as u8, (at >> 8) as u8, 0]))));
    let many = media(&"<__media__>".repeat(images.len()), &Vec::from_iter(images.iter().map(String::as_str)));
    let connection = server.open("/completion", &many);
    let encoded = || server.metric("tallow_image_tiles_encoded_total");
    wait_until("it encodes", || encoded() > 0.0);
    assert_eq!(server.ok("/completion", &json!({"prompt": "Hi"}))["tokens_predicted"], 8);
    drop(connection);
    server.wait_for_load(0, 0);
    assert!(encoded() < 2000.0);
}
