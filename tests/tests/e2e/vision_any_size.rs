//! What is particular to encoders that take an image of any size. `vision.rs` has the tests of all encoders.

use serde_json::json;
use tallow::{Error, Image, Model, Options, Plan, Prompt, Quant, Request};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, fingerprint, load, prompt, request};

fn about_a_blank(width: u32, height: u32) -> Request {
    let mut file = std::io::Cursor::new(Vec::new());
    image::GrayImage::new(width, height).write_to(&mut file, image::ImageFormat::Png).unwrap();
    let mut request = request(&[], 2);
    request.prompt = Prompt::Media("<__media__>".into(), vec![Image::new(file.into_inner()).unwrap()]);
    request
}

/// Without the two control tokens around it.
fn tokens_of(model: &Model, width: u32, height: u32) -> usize {
    answer(model, about_a_blank(width, height)).1.prompt_tokens - 2
}

/// The counts are from transformers' `smart_resize` and `get_aspect_ratio_preserving_size`, with the same limits.
#[test]
fn an_image_gets_as_many_tokens_as_the_models_own_processor_gives_it() {
    let sizes = [(1, 1), (96, 160), (640, 480), (300, 2000), (3000, 130)];
    for (name, min, max, expected) in [
        ("qwen3-vl", None, None, [16, 15, 24, 28, 26]),
        ("qwen3-vl", Some(2), Some(200), [4, 4, 80, 155, 94]),
        ("qwen3-vl", Some(60), Some(90), [64, 60, 80, 72, 45]),
        ("gemma4-vision", None, None, [16, 15, 15, 11, 20]),
        ("gemma4-vision", None, Some(7), [4, 6, 6, 6, 7]),
        ("gemma4-vision", Some(30), None, [25, 28, 24, 28, 26]),
    ] {
        let model = load(fixtures::model(name), |options| {
            options.image_min_tokens = min;
            options.image_max_tokens = max;
        });
        assert_eq!(
            sizes.map(|(width, height)| tokens_of(&model, width, height)),
            expected,
            "{name}, {min:?} to {max:?}"
        );
    }
}

/// transformers refuses such an image, or gives it more tokens than the encoder has room for.
#[test]
fn a_very_thin_image_stays_within_the_limit() {
    for (name, limit) in [("qwen3-vl", 31), ("gemma4-vision", 20)] {
        let model = load(fixtures::model(name), |_| {});
        assert_eq!([tokens_of(&model, 30_000, 1), tokens_of(&model, 1, 30_000)], [limit; 2], "{name}");
    }
}

#[test]
fn the_cache_tells_apart_images_that_differ_only_in_shape() {
    for name in ["qwen3-vl", "gemma4-vision"] {
        let model = load(fixtures::model(name), |_| {});
        let wide = answer(&model, about_a_blank(384, 192)).0;
        let tall = answer(&model, about_a_blank(192, 384)).0;
        let cold = answer(&load(fixtures::model(name), |_| {}), about_a_blank(192, 384)).0;
        assert!(tall == cold && tall != wide, "{name}");
    }
}

/// Each file is tokens 3 to 8, saved at F32 by release 0.1.0, which left the folder's encoder out.
#[test]
fn a_slot_that_0_1_0_saved_without_the_encoder_continues() {
    let tokens = Vec::from_iter(3..12);
    for name in ["qwen35-vision", "gemma4-vision"] {
        let model = || load(fixtures::model(name), |options| options.quant = Some(Quant::F32));
        let restored = model();
        assert!(restored.info().vision);
        restored.restore_slot(0, fixtures::path(&format!("slots/0.1.0-{name}"))).unwrap();
        let mut resumed = request(&tokens, 1);
        resumed.slot = Some(0);
        let (resumed, summary) = answer(&restored, resumed);
        let (cold, _) = answer(&model(), request(&tokens, 1));
        assert_eq!(summary.cached_tokens, 6, "{name}");
        assert!((resumed[0].logprob.unwrap() - cold[0].logprob.unwrap()).abs() < 0.005, "{name}");
    }
}

#[test]
fn without_its_encoder_a_model_has_the_same_text_and_fingerprint() {
    for name in ["qwen3-vl", "gemma4-vision", "idefics3"] {
        let whole = load(fixtures::model(name), |_| {});
        let text_only = load(fixtures::model(name), |options| options.text_only = true);
        assert!(whole.info().vision && !text_only.info().vision);
        assert!(text_only.plan().weights_bytes < whole.plan().weights_bytes);
        assert!(answer(&text_only, request(&prompt(1, 20), 4)).0 == answer(&whole, request(&prompt(1, 20), 4)).0);
        assert_eq!(fingerprint(&text_only), fingerprint(&whole));
    }
    let picture = fixtures::path("pictures/circle.png");
    let model = fixtures::model("qwen3-vl");
    run(&["run", model.to_str().unwrap(), "Hi", "--no-mmproj", "--image", picture.to_str().unwrap()], "")
        .assert_failure(&["only text"]);
}

#[test]
fn an_encoder_that_does_not_fit_is_left_out() {
    let model = fixtures::model("qwen35-vision");
    let plan = |set: &dyn Fn(&mut Options)| {
        let mut options = Options::default();
        options.device = tallow::Device::Cuda(0);
        options.gpu_layers = Some(99);
        options.window = Some(64);
        options.parallel = 1;
        options.image_max_tokens = Some(16_384);
        options.gpu_memory = Some(1 << 40);
        set(&mut options);
        Plan::of(model.to_str().unwrap(), &options).unwrap()
    };
    let text_only = plan(&|options| options.text_only = true);
    assert!(plan(&|_| ()).weights_bytes > text_only.weights_bytes);
    assert_eq!(plan(&|options| options.gpu_memory = Some(1 << 30)).weights_bytes, text_only.weights_bytes);
    let unsplit = plan(&|options| {
        options.gpu_memory = Some(1 << 30);
        options.gpu_layers = None;
    });
    assert_eq!(unsplit.gpu_layers, unsplit.layers);
}

#[test]
fn a_folder_whose_encoder_cannot_be_read_still_takes_text() {
    let changes: [fn(&mut Recipe, &std::path::Path); 3] = [
        |recipe, folder| {
            recipe.config["vision_config"]["hidden_act"] = json!("relu");
            recipe.write(folder, 1);
        },
        |_, folder| std::fs::remove_file(folder.join("preprocessor_config.json")).unwrap(),
        // This tokenizer has none of the image's control tokens.
        |_, folder| {
            std::fs::copy(fixtures::path("tiny/tokenizer.json"), folder.join("tokenizer.json")).unwrap();
        },
    ];
    for change in changes {
        let folder = tempfile::tempdir().unwrap();
        let mut recipe = Recipe::of("qwen35-vision");
        recipe.write(folder.path(), 1);
        change(&mut recipe, folder.path());
        let model = load(&folder, |_| {});
        assert!(!model.info().vision);
        assert_eq!(answer(&model, request(&prompt(1, 5), 3)).0.len(), 3);
    }
}

#[test]
fn the_projector_of_another_model_is_refused_with_both_names() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("eyes.gguf");
    run(&["convert", fixtures::model("qwen3-vl-moe").to_str().unwrap(), out.to_str().unwrap()], "").success();
    // All have the same width. They differ in their layers of DeepStack, or in having M-RoPE.
    for name in ["qwen3-vl", "qwen35", "qwen3"] {
        let mut options = Options::default();
        options.projector = Some(folder.path().join("mmproj-eyes.gguf"));
        let Err(Error::Corrupt(message)) = Model::load(fixtures::model(name).to_str().unwrap(), options) else {
            panic!("{name} took it")
        };
        assert!(message.contains("mmproj-eyes.gguf") && message.contains(&format!("the one of {name}.")), "{message}");
    }
}
