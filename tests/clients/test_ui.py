"""The page at /ui, in Chromium, with tiny random models. Where an answer's text or timing matters, the test scripts it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from conftest import serving
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror='document.title=1'><b>bold</b>"
FIXTURES = Path(__file__).parents[1] / "fixtures"
PICTURE = min((FIXTURES / "pictures").glob("*.png"))
SEEING = "<i>eyes</i>"
WIDE = {"width": 1200, "height": 640}
NARROW = {"width": 390, "height": 700}

# Takes the place of the chat route. `feed(text)` adds to the open stream, and `asked` lists the requests.
SCRIPTED_ROUTE = """() => {
  const realFetch = window.fetch;
  window.asked = [];
  window.fetch = async (path, options) => {
    if (path !== "v1/chat/completions") return realFetch(path, options);
    window.asked.push(JSON.parse(options.body));
    const start = (stream) => {
      window.feed = (text) => stream.enqueue(new TextEncoder().encode(text));
      window.hangUp = () => stream.close();
      options.signal.onabort = () => stream.error(options.signal.reason);
    };
    return new Response(new ReadableStream({ start }));
  };
}"""


def write_model(name, folder):
    """One of the Rust tests' tiny models. Any weights will do, since the page only has to show an answer."""
    folder.mkdir()
    recipe = json.loads((FIXTURES / "tiny" / f"{name}.json").read_text())
    random = np.random.default_rng(0)
    shapes = {name.replace(".N.", ".0."): shape for name, shape in recipe["shapes"].items()}
    weights = {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer.from_file(str(FIXTURES / "tiny" / "tokenizer.json"))
    if seeing := recipe.get("seeing"):
        tokenizer.add_special_tokens(seeing["controls"])
        (folder / "preprocessor_config.json").write_text(json.dumps(seeing["processor"]))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(recipe["config"]))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    embedder = write_model("llama-1", parent / "embedder")
    (embedder / "modules.json").write_text(json.dumps([{"type": "Transformer"}, {"type": "Pooling"}]))
    (embedder / "1_Pooling").mkdir()
    (embedder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    others = ["-m", write_model("idefics3", parent / "seeing"), "--alias", SEEING, "-m", embedder]
    return [write_model("llama-1", parent / "text"), *others, "-n", "16", "--ignore-eos", "--image-max-tokens", "64"]


@pytest.fixture(scope="module")
def server(models):
    with serving(*models) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=20_000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, server):
    """Whatever a test does, the page throws nothing and requests nothing from elsewhere."""
    context = browser.new_context(viewport=WIDE, permissions=["clipboard-read"])
    page = context.new_page()
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{server.url}/ui")
    expect(page.locator("option")).not_to_have_count(0)
    yield page
    context.close()
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)


@pytest.fixture
def scripted(page):
    page.evaluate(SCRIPTED_ROUTE)
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def submit(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def send(page, text):
    """Asks the real server, and waits for the whole answer."""
    answers = page.locator(".assistant .actions").count()
    submit(page, text)
    expect(page.locator(".assistant .actions")).to_have_count(answers + 1)


def feed(page, delta, finish=None, **fields):
    expect(page.locator("#send")).to_have_text("Stop")
    chunk = {"choices": [{"delta": delta, "finish_reason": finish}], **fields}
    page.evaluate("text => feed(text)", f"data: {json.dumps(chunk)}\n\n" + ("data: [DONE]\n\n" if finish else ""))
    if finish:
        expect(page.locator("#send")).to_have_text("Send")


def exchange(page, question, answer):
    submit(page, question)
    feed(page, {"content": answer}, "stop")


def last_request(page):
    return [(message["role"], message["content"]) for message in page.evaluate("asked.at(-1).messages")]


def attach(page, file=PICTURE):
    previews = page.locator("#attachments img").count()
    page.locator("#files").set_input_files(file)
    expect(page.locator("#attachments img")).to_have_count(previews + 1)


def test_a_reload_keeps_the_chat_the_draft_the_model_and_the_settings(page):
    page.get_by_label("Model").select_option(SEEING)
    page.get_by_label("System prompt").fill("Be brief.")
    attach(page)
    send(page, "First")
    before = page.locator("#transcript").inner_text()
    attach(page)
    page.get_by_label("Message").fill("Half a thought")
    page.reload()
    expect(page.locator("#transcript")).to_have_text(before, use_inner_text=True)
    expect(page.get_by_label("Message")).to_have_value("Half a thought")
    expect(page.get_by_label("Model")).to_have_value(SEEING)
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(page.locator(".user img, #attachments img")).to_have_count(2)


def test_chats_are_listed_reopened_and_deleted(page):
    send(page, "First chat")
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    send(page, "Second chat")
    expect(page.locator("#chat-list a")).to_have_text(["Second chat", "First chat"])
    page.get_by_role("link", name="First chat").click()
    expect(page.locator(".user .text")).to_have_text(["First chat"])
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete First chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    expect(page.locator("#chat-list a")).to_have_text(["Second chat"])


def test_markdown_is_rendered_and_code_is_monospaced_and_can_be_copied(scripted):
    code = "if a < b:\n    print('**not bold**')"
    text = "## Steps\n1. **Mix** the `flour`\n   - *gently*, in snake_case_style\n2. Bake\n\n"
    text += (
        f"| a | b |\n|---|---|\n| 1 | 2 |\n\n> 2 * 3 * 4\n\n```python\n{code}\n```\n[More](https://example.com/a_(b))"
    )
    exchange(scripted, "Hi", text)
    answer = scripted.locator(".markdown")
    for selector, expected in [
        ("h2", ["Steps"]),
        ("ol > li strong", ["Mix"]),
        ("ol > li > ul em", ["gently"]),
        ("ol > li:nth-child(2)", ["Bake"]),
        ("th, td", ["a", "b", "1", "2"]),
        ("blockquote", ["2 * 3 * 4"]),
        ("a[href='https://example.com/a_(b)']", ["More"]),
    ]:
        expect(answer.locator(selector)).to_have_text(expected)
    assert answer.locator("pre code").evaluate("code => getComputedStyle(code).fontFamily").endswith("monospace")
    for copy, expected in [(".code button", code), (".assistant .actions button:text('Copy')", text)]:
        scripted.locator(copy).click()
        assert scripted.evaluate("navigator.clipboard.readText()") == expected


def test_html_stays_text_and_markdown_loads_nothing(scripted):
    exchange(scripted, MARKUP, f"{MARKUP} ![cat](https://example.com/cat.png) [run](javascript:alert(1))")
    for place in [".user", ".markdown", "#chat-list"]:
        expect(scripted.locator(place)).to_contain_text(MARKUP)
    expect(scripted.locator(".markdown a")).to_have_text(["cat"])
    assert (scripted.locator("img, b, i").count(), scripted.title()) == (0, "Tallow")


def test_any_jumble_of_marks_is_rendered(scripted):
    pieces = [*"*_`~#>|-[]()\\\n\n  a", "```", "**", "1. ", "- ", "\t", "\r", "\u2028"]
    jumble = "".join(np.random.default_rng(0).choice(pieces, 20_000)).replace("```", "``").replace("~~~", "~~")
    exchange(scripted, "Hi", "> " * 5000 + "\n" + "- " * 5000 + "\n" + jumble + "\n\nThe end")
    expect(scripted.locator(".markdown")).to_contain_text("The end")


@pytest.mark.parametrize("size", [WIDE, NARROW])
def test_in_a_full_chat_answers_and_errors_land_in_sight(page, size):
    page.set_viewport_size(size)
    page.get_by_label("Model").select_option(SEEING)
    send(page, "a\n" * 60)
    expect(page.locator(".assistant .actions").last).to_be_in_viewport()
    page.locator("main").evaluate("main => main.scrollTop = 0")
    attach(page)
    send(page, "What is this?")
    expect(page.locator(".assistant .actions").last).to_be_in_viewport()
    submit(page, "far too long " * 400)
    expect(page.locator("#notice")).to_contain_text("512")
    expect(page.locator("#notice")).to_be_in_viewport()


def test_a_reader_who_scrolls_up_is_left_there(scripted):
    submit(scripted, "Hi")
    feed(scripted, {"content": "line\n\n" * 80})
    expect(scripted.locator(".markdown p")).to_have_count(80)
    expect(scripted.locator(".markdown p").last).to_be_in_viewport()
    scripted.locator("main").hover()
    scripted.mouse.wheel(0, -10_000)
    expect(scripted.locator(".user")).to_be_in_viewport()
    feed(scripted, {"content": "more"}, "stop")
    expect(scripted.locator(".user")).to_be_in_viewport()


def test_a_failed_send_gives_back_the_text_and_the_attachment(page):
    page.get_by_label("Model").select_option(SEEING)
    attach(page, {"name": "broken.png", "mimeType": "image/png", "buffer": b"not a picture"})
    submit(page, "What is this?")
    expect(page.locator("#notice")).to_contain_text("image")
    expect(page.get_by_label("Message")).to_have_value("What is this?")
    expect(page.locator("#attachments img")).to_have_count(1)
    expect(page.locator("article")).to_have_count(0)


def test_a_text_model_says_that_it_cannot_see_and_goes_on_with_a_chat_that_has_a_picture(page):
    attach(page)
    submit(page, "What is this?")
    expect(page.locator("#notice")).to_contain_text("smol cannot see pictures")
    page.get_by_label("Model").select_option(SEEING)
    send(page, "What is this?")
    page.get_by_label("Model").select_option("smol")
    send(page, "And now?")
    expect(page.locator(".assistant").last).to_contain_text("cannot see this chat's pictures")
    expect(page.locator("#notice")).to_be_hidden()


def test_a_question_that_is_stopped_before_its_first_word_is_in_the_next_request(scripted):
    submit(scripted, "One")
    button(scripted, "Stop").click()
    expect(scripted.locator(".mark")).to_have_text(["Stopped."])
    exchange(scripted, "Two", "Both")
    assert last_request(scripted) == [("user", "One"), ("user", "Two")]


def test_answers_that_are_cut_stopped_or_interrupted_are_marked(page):
    send(page, "Hi")
    page.evaluate(SCRIPTED_ROUTE)
    exchange(page, "Whole", "Done.")
    for end in [button(page, "Stop").click, lambda: page.evaluate("hangUp()")]:
        submit(page, "Go on")
        feed(page, {"content": "Half"})
        expect(page.locator("[aria-busy] .markdown")).to_have_text("Half")
        end()
        expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator(".mark")).to_have_count(3)
    expect(page.locator(".mark")).to_contain_text(["Cut off", "Stopped", "Interrupted"])


def test_a_file_that_is_deleted_after_it_was_attached_is_sent(page, tmp_path):
    page.get_by_label("Model").select_option(SEEING)
    copy = Path(shutil.copy(PICTURE, tmp_path))
    attach(page, copy)
    copy.unlink()
    send(page, "What is this?")
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator(".user img")).to_have_count(1)


def test_an_attachment_has_a_preview_and_can_be_removed(scripted):
    attach(scripted)
    assert scripted.locator("#attachments img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    button(scripted, f"Remove {PICTURE.name}").click()
    exchange(scripted, "Only text", "Yes")
    assert last_request(scripted) == [("user", "Only text")]


def test_the_picker_leaves_out_embedders_and_marks_the_models_that_see(page, server):
    assert len(server.timed("/v1/models")[1]["data"]) == 3
    expect(page.locator("option")).to_have_text(["smol", f"{SEEING} (sees pictures)"])


def test_the_live_view_goes_when_the_server_dies(page, models):
    with serving(*models) as doomed:
        page.goto(f"{doomed.url}/ui")
        expect(page.locator("option")).to_have_count(2)
        send(page, "Hi")
        send(page, "Again")
        expect(page.locator("#slots dt")).to_have_count(4)
        expect(page.locator("dt:text-is('Cache hits') + dd")).to_have_text("1")
    expect(page.locator("#trouble")).to_have_text("The server does not answer.")
    expect(page.locator("#live")).to_be_hidden()


def test_the_key_is_asked_for_in_plain_words(page, models):
    with serving(*models, "--api-key", "sesame") as guarded:
        page.goto(f"{guarded.url}/ui")
        for words, key in [("This server needs an API key.", "wrong"), ("did not accept that API key", "sesame")]:
            expect(page.locator("footer")).to_contain_text(words, use_inner_text=True)
            assert "header" not in page.locator("body").inner_text().lower()
            page.locator("#key").fill(key)
            button(page, "Use key").click()
        expect(page.locator("option")).to_have_count(2)
        page.reload()
        expect(page.locator("option")).to_have_count(2)
        send(page, "Hi")


def test_on_a_phone_nothing_jumps(scripted):
    scripted.set_viewport_size(NARROW)

    def boxes():
        assert scripted.evaluate("document.documentElement.scrollWidth") == NARROW["width"]
        return [scripted.locator(part).bounding_box() for part in ["#send", "main"]]

    at_rest = boxes()
    submit(scripted, "Hi")
    feed(scripted, {"content": "```\n" + "wide " * 100})
    expect(scripted.locator("pre")).to_be_visible()
    assert boxes() == at_rest
    feed(scripted, {}, "stop")
    button(scripted, "Settings").click()
    expect(scripted.locator("#live")).to_be_visible()
    assert boxes() == at_rest
    attach(scripted)
    assert boxes()[0] == at_rest[0]


def test_retry_and_edit_replace_what_follows(scripted):
    exchange(scripted, "One", "A")
    exchange(scripted, "Two", "B")
    button(scripted, "Retry").click()
    feed(scripted, {"content": "C"}, "stop")
    assert last_request(scripted) == [("user", "One"), ("assistant", "A"), ("user", "Two")]
    expect(scripted.locator(".markdown")).to_have_text(["A", "C"])

    scripted.get_by_label("Message").fill("A draft")
    button(scripted, "Edit").first.click()
    expect(scripted.get_by_label("Message")).to_have_value("One")
    exchange(scripted, "Uno", "D")
    assert last_request(scripted) == [("user", "Uno")]
    expect(scripted.locator(".user .text, .markdown")).to_have_text(["Uno", "D"])
    expect(scripted.get_by_label("Message")).to_have_value("A draft")


def test_an_edit_outlasts_a_reload_and_stopping_it_early_keeps_the_old_messages(page):
    send(page, "One")
    button(page, "Edit").click()
    page.get_by_label("Message").fill("Uno")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Uno")
    expect(page.locator("option")).to_have_count(2)
    page.evaluate(SCRIPTED_ROUTE)
    button(page, "Send").click()
    expect(page.locator(".user .text")).to_have_text(["Uno"])
    button(page, "Stop").click()
    expect(page.locator(".user .text")).to_have_text(["One"])
    expect(page.get_by_label("Message")).to_have_value("Uno")


def test_a_chat_with_only_a_draft_is_listed(page):
    page.get_by_label("Message").fill("Unsent")
    button(page, "New chat").click()
    expect(page.get_by_label("Message")).to_have_value("")
    page.get_by_role("link", name="Unsent").click()
    expect(page.get_by_label("Message")).to_have_value("Unsent")


def test_two_tabs_add_to_one_chat(page):
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator("option")).to_have_count(2)
    send(page, "One")
    expect(other.locator(".mark")).to_contain_text("Cut off")
    send(other, "Two")
    page.reload()
    expect(page.locator(".user .text")).to_have_text(["One", "Two"])


def test_settings_reach_the_request_and_progress_is_shown(scripted):
    scripted.get_by_label("System prompt").fill("Be brief.")
    scripted.get_by_label("Temperature").fill("0")
    scripted.get_by_label("Token limit").fill("7")
    submit(scripted, "Hi")
    feed(scripted, {}, prompt_progress={"total": 900, "cache": 0, "processed": 512})
    expect(scripted.locator(".status")).to_contain_text("512 of 900")
    assert scripted.evaluate("asked[0]") == {
        "model": "smol",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "stream": True,
        "return_progress": True,
        "temperature": 0,
        "max_tokens": 7,
    }
