"""The page at /ui, in Chromium. TALLOW_TEST_SCREENSHOT names a file for a picture of it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from conftest import MODEL, serving
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror='document.title=1'><b>bold</b>"
FIXTURES = Path(__file__).parents[1] / "fixtures"
PICTURE = min((FIXTURES / "pictures").glob("*.png"))


def write_vision_model(folder):
    """The tiny Idefics3 of the Rust tests. Any weights will do, since the page only has to show an answer."""
    recipe = json.loads((FIXTURES / "tiny" / "idefics3.json").read_text())
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in recipe["shapes"].items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer.from_file(str(FIXTURES / "tiny" / "tokenizer.json"))
    tokenizer.add_special_tokens(recipe["seeing"]["controls"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(recipe["config"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe["seeing"]["processor"]))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")


def test_a_chat_with_an_image_streams_and_text_stays_text(tmp_path):
    write_vision_model(tmp_path)
    flags = ["--api-key", "sesame", "-n", "16", "--image-max-tokens", "64", "--quant", "q8_0"]
    other = ["-m", tmp_path, "--alias", "<i>eyes</i>"]
    with serving(MODEL, *other, *flags) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, urls, errors = browser.new_page(viewport={"width": 1000, "height": 640}), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=120_000)
        page.goto(f"{server.url}/ui")
        page.get_by_label("API key").fill("sesame")
        expect(page.locator("option")).to_have_text(["smol", "<i>eyes</i>"])

        def send(text, answers):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")
            expect(page.locator(".assistant small, .assistant .error")).to_have_count(answers)
            expect(page.locator("#send")).to_have_text("Send")

        send(f"Repeat this: {MARKUP}", 1)
        expect(page.locator(".user")).to_contain_text(MARKUP)
        assert (page.locator("main img, main b, i").count(), page.title()) == (0, "Tallow")
        send("What is the capital of Japan?", 2)
        expect(page.locator(".assistant").last).to_contain_text("Tokyo")
        expect(page.locator("dt:text-is('Cache hits') + dd")).to_have_text("1")
        expect(page.locator("#slots dt")).to_have_count(4)

        for answers, (model, expected) in enumerate([("smol", ".error"), ("<i>eyes</i>", "small")], 3):
            page.get_by_label("Model").select_option(model)
            page.locator("#images").set_input_files(PICTURE)
            send("Describe this picture.", answers)
            expect(page.locator(".assistant").last.locator(expected)).to_be_visible()
        if path := os.environ.get("TALLOW_TEST_SCREENSHOT"):
            page.screenshot(path=path)
        assert not errors
        assert all(url.startswith((server.url, "data:")) for url in urls)
