"""Pulling, creating and running models with the real `ollama` command and with Tallow's own, against the real Ollama."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import mock_registry
import ollama_files
import pytest
import real_ollama
from harness import TALLOW, serve
from mock_registry import digest_of

pytestmark = real_ollama.needs_ollama

GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_predict": 6, "num_thread": 1}
TEMPLATE = "{{ range .Messages }}<|start_header_id|>{{ .Role }}: {{ .Content }}<|eot_id|>{{ end }}assistant:"
DIRECTIVES = f'''TEMPLATE """{TEMPLATE}"""
SYSTEM """Be brief,
and kind."""
PARAMETER temperature 0
PARAMETER repeat_penalty 1
PARAMETER num_predict 6
PARAMETER num_thread 1
PARAMETER stop "<one>"
PARAMETER stop two
MESSAGE user is it day
MESSAGE assistant yes
LICENSE Free
'''


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=False)]


CHATS = [
    turns("hello"),
    turns("hello there", "hi", "and now\n"),
    [{"role": "system", "content": "be nice"}, *turns("hello there", "hi", "and now")],
    [*turns("one"), *turns("two")],
]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "base.gguf"
    ollama_files.llama3(seed=1).with_tokenizer(pre="llama-bpe").write(path)
    return path


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with real_ollama.serve(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture
def registry(weights):
    with mock_registry.running() as registry:
        messages = turns("is it day", "yes")
        layers = {"template": TEMPLATE, "system": "Be brief.", "params": GREEDY, "messages": messages}
        registry.publish("tiny", "latest", model=weights.read_bytes(), **layers)
        yield registry


@pytest.fixture
def environment(tmp_path, registry):
    stores = {"TALLOW_HOME": str(tmp_path / "home"), "OLLAMA_MODELS": str(tmp_path / "none")}
    return stores | {"TALLOW_REGISTRY": f"http://{registry.host}"}


@pytest.fixture
def tallow(weights, environment):
    with serve(weights, "-t", 1, alias="base", environment=environment) as server:
        yield server


@pytest.fixture
def cli(tmp_path, environment):
    """Runs `tallow`. With `error`, it must fail with those words."""

    def run(*args, error=None):
        line = [TALLOW, *map(str, args)]
        env = os.environ | environment
        done = subprocess.run(line, env=env, cwd=tmp_path, input="", capture_output=True, text=True, check=False)
        assert (done.returncode != 0, (error or "") in done.stderr) == (error is not None, True), done.stderr
        return done.stdout

    return run


def generate(server, model, **fields):
    answer = server.timed("/api/generate", {"model": model, "prompt": "hello", "stream": False} | fields)[1]
    return answer["prompt_eval_count"], answer["response"]


def names(server):
    return {model["name"] for model in server.timed("/api/tags")[1]["models"]}


def kept_files(tmp_path):
    """What the store has, apart from downloads that a retry may go on with."""
    files = (path for path in (tmp_path / "home").rglob("*") if path.is_file() and path.stat().st_size)
    return {path: path.read_bytes() for path in files if "incoming" not in path.parts}


def test_the_real_command_pulls_creates_shows_runs_copies_and_removes(tallow, ollama, registry, weights, tmp_path):
    pulled = f"{registry.host}/library/tiny"
    (tmp_path / "FromFile").write_text(f"FROM {weights}\n{DIRECTIVES}")
    (tmp_path / "FromName").write_text("FROM made\nSYSTEM Be long.\nPARAMETER num_predict 4\n")

    def observe(server):
        def command(*args):
            return real_ollama.command(server, tmp_path, *args).stdout

        command("pull", "--insecure", pulled)
        command("create", "made", "-f", "FromFile")
        command("create", "child", "-f", "FromName")
        command("cp", "child", "twin")
        command("rm", "child")
        lines = command("show", "--modelfile", "twin").splitlines()
        listed = {model["name"]: model["digest"] for model in server.timed("/api/tags")[1]["models"]}
        return {
            "modelfile": sorted(line.replace('"', "") for line in lines if line and not line.startswith(("#", "FROM"))),
            "template": command("show", "--template", "twin"),
            "pulled digest": listed[f"{pulled}:latest"],
            "names": [name in listed for name in ["made:latest", "child:latest", "twin:latest"]],
            "answers": [generate(server, model) for model in [pulled, "made", "twin"]],
            "run": command("run", "twin", "hello"),
        }

    expected = observe(ollama)
    assert expected["names"] == [True, False, True] and "PARAMETER stop two" in expected["modelfile"]
    assert observe(tallow) == expected


def ollamas_own_templates(ollama, folder):
    """The Go templates that Ollama comes with. It gives one to a file whose Jinja template is in its binary's index."""
    binary = Path(os.environ["TALLOW_TEST_OLLAMA"]).read_bytes()
    start = re.search(rb'\[\s+\{\s+"template": "', binary).start()
    index, _ = json.JSONDecoder().raw_decode(binary[start : start + 200_000].decode(errors="replace"))
    model = ollama_files.llama3(seed=1)
    (folder / "Modelfile").write_text("FROM ./known.gguf\n")
    for name, jinja in {entry["name"]: entry["template"] for entry in index}.items():
        replace(model, chat_template=jinja).write(folder / "known.gguf")
        real_ollama.command(ollama, folder, "create", "known")
        yield name, ollama.timed("/api/show", {"model": "known"})[1]["template"]


def test_ollamas_own_templates_give_the_prompts_that_they_give_there(tallow, ollama, weights, tmp_path):
    templates = dict(ollamas_own_templates(ollama, tmp_path))
    assert len(set(templates.values())) > 15
    for name, template in templates.items():
        (tmp_path / "Modelfile").write_text(f'FROM {weights}\nTEMPLATE """{template}"""\n')
        for server in [ollama, tallow]:
            real_ollama.command(server, tmp_path, "create", "templated")
        for messages in CHATS:
            body = {"model": "templated", "messages": messages, "stream": False, "options": GREEDY | {"num_predict": 1}}
            counts = [server.timed("/api/chat", body)[1]["prompt_eval_count"] for server in [tallow, ollama]]
            assert counts[0] == counts[1], (name, messages)
            rendered = ollama.timed("/api/chat", body | {"_debug_render_only": True})[1]["_debug_info"]
            assert tallow.timed("/apply-template", body)[1]["prompt"] == rendered["rendered_template"], name


def test_generate_takes_base_models_templates_contexts_and_suffixes_as_ollama_does(tallow, ollama, weights, tmp_path):
    infill = "{{ if .Suffix }}<|start_header_id|>{{ .Prompt }}<|end_header_id|>{{ .Suffix }}{{ else }}{{ .Prompt }}!{{ end }}"
    for name, directives in [("plain", ""), ("made", DIRECTIVES), ("coder", f'TEMPLATE """{infill}"""')]:
        (tmp_path / "Modelfile").write_text(f"FROM {weights}\n{directives}")
        for server in [ollama, tallow]:
            real_ollama.command(server, tmp_path, "create", name)
    for model, fields in [
        ("plain", {"prompt": "a <|eot_id|> b"}),
        ("plain", {"template": "{{ .System }}|{{ .Prompt }}|{{ .Response }}|", "system": "so"}),
        ("plain", {"context": [32, 33, 34], "prompt": "\nhello"}),
        ("made", {"template": "{{ .Prompt }}", "context": [70], "prompt": "<|eot_id|>hello"}),
        ("made", {"context": [32, 33, 34]}),
        ("coder", {"suffix": "the end"}),
        ("coder", {}),
    ]:
        if "context" in fields:
            # Tallow's context has the BOS token, which Ollama's lacks and gets when its text is tokenized again.
            bos = tallow.timed("/tokenize", {"content": "", "add_special": True})[1]["tokens"]
            ours = fields | {"context": bos + fields["context"]}
        else:
            ours = fields
        assert generate(tallow, model, options=GREEDY, **ours) == generate(ollama, model, options=GREEDY, **fields), (
            fields
        )
    assert "insert" in tallow.timed("/api/show", {"model": "coder"})[1]["capabilities"]
    with pytest.raises(RuntimeError, match="400.*no tokens for fill-in-the-middle"):
        generate(tallow, "made", suffix="the end")


def test_a_long_prompt_loses_the_tokens_after_its_first_few_and_the_response_says_so(tallow):
    text = "".join(f"{number}," for number in range(100))
    tokens = tallow.timed("/tokenize", {"content": text, "add_special": True})[1]["tokens"]
    body = {"model": "base", "prompt": text, "stream": False, "options": GREEDY | {"num_ctx": 64, "num_keep": 3}}
    with tallow.open("/api/generate", body) as response:
        dropped = int(response.headers["x-tallow-dropped-tokens"])
        answer = json.load(response)
    # The BOS token is kept too, and the window has room for the answer.
    assert (dropped, answer["eval_count"]) == (len(tokens) - (64 - 6), 6)
    assert answer["context"][:-6] == tokens[:4] + tokens[4 + dropped :]
    assert tallow.timed("/api/generate", body | {"prompt": "," * 63})[1]["eval_count"] == 6
    with pytest.raises(RuntimeError, match="400.*exceeds the context length"):
        tallow.timed("/api/generate", body | {"truncate": False})


def test_tallows_commands_do_what_ollamas_do(cli, tallow, ollama, weights, tmp_path):
    modelfile = f"FROM {weights}\n{DIRECTIVES}"
    (tmp_path / "Modelfile").write_text(modelfile)
    real_ollama.command(ollama, tmp_path, "create", "made")
    expected = generate(ollama, "made")
    cli("create", "made")
    shown = cli("show", "made", "--modelfile")

    lower_case = re.sub(r"^[A-Z]{4,} ", lambda keyword: keyword[0].lower(), modelfile, flags=re.MULTILINE)
    for saved in ["\ufeff" + modelfile.replace("\n", "\r\n"), lower_case, shown]:
        (tmp_path / "Saved").write_bytes(saved.encode())
        cli("create", "again", "-f", "Saved")
        assert cli("show", "again", "--modelfile") == shown
    cli("cp", "again", "twin")
    cli("rm", "made")
    cli("rm", "again")
    assert generate(tallow, "twin") == expected
    assert cli("run", "twin", "hello") == expected[1] + "\n"

    assert "twin:latest" in cli("ps", "--port", tallow.port)
    cli("stop", "twin", "--port", tallow.port)
    assert "twin" not in cli("ps", "--port", tallow.port)
    cli("stop", "absent", "--port", tallow.port, error="not found")
    cli("rm", "twin")
    assert kept_files(tmp_path) == {}


def test_run_pulls_a_name_but_never_a_mistyped_path(cli, registry, tmp_path):
    (tmp_path / "mine.gguf").touch()
    for path in ["mine", "tiny.gguf", "./tiny", "/tiny", "a/b/tiny"]:
        cli("run", path, "hello", error=path)
    cli("run", "tiny", "hello", "--offline", error="--offline")
    assert registry.requests == []
    answer = cli("run", "tiny", "hello")
    registry.requests.clear()
    assert (cli("run", "tiny:latest", "hello"), registry.requests) == (answer, [])
    cli("pull", "tiny:8b", error="has no model")


def test_a_broken_pull_keeps_nothing_and_the_next_goes_on_from_there(cli, registry, weights, tmp_path):
    content = weights.read_bytes()
    digest = digest_of(content)
    registry.blobs[digest] = content[:-1] + b"?"
    cli("pull", "tiny", error="does not match its digest")
    assert not list((tmp_path / "home").rglob("*.partial"))
    registry.blobs[digest] = content

    registry.cut_at = len(content) // 2
    cli("pull", "tiny", error="cannot download")
    assert kept_files(tmp_path) == {}
    registry.cut_at = None
    registry.requests.clear()
    cli("pull", "tiny")
    assert [start for path, start in registry.requests if path.endswith(digest)] == [len(content) // 2]
    assert content in kept_files(tmp_path).values()


def test_a_model_of_an_unknown_family_is_refused_before_its_weights_are_downloaded(cli, registry):
    registry.publish("odd", "latest", family="unheard", model=b"weights")
    cli("pull", "odd", error="unheard")
    assert not any(path.endswith(digest_of(b"weights")) for path, _ in registry.requests)
    registry.publish("junk", "latest", model=b"weights")
    cli("pull", "junk", error="cannot run junk")


def test_weights_stay_while_a_record_that_may_use_them_cannot_be_read(cli, weights, tmp_path):
    cli("pull", "tiny")
    (tmp_path / "home/models/other.json").write_text("{")
    cli("rm", "tiny")
    assert weights.read_bytes() in kept_files(tmp_path).values()


def test_a_broken_create_leaves_the_store_as_it_was(cli, tallow, weights, tmp_path):
    cli("pull", "tiny")
    before = kept_files(tmp_path)
    (tmp_path / "cut.gguf").write_bytes(weights.read_bytes()[:1000])
    (tmp_path / "other").mkdir()
    ollama_files.llama3(seed=2).write(tmp_path / "other" / weights.name)
    for modelfile, error in [
        ("FROM tiny\n\nPARAMETER top_k many", "line 3"),
        ('FROM tiny\nTEMPLATE """one\n{{ if }}"""', "line 2"),
        ("FROM ./cut.gguf", "cut.gguf"),
        (f"FROM {weights}\nFROM other/{weights.name}", "two of the Modelfile's files"),
        (f"FROM tiny\nADAPTER {weights}", "adapter"),
    ]:
        (tmp_path / "Modelfile").write_text(modelfile)
        cli("create", "tiny", error=error)
        assert kept_files(tmp_path) == before

    # The harness sends this text as JSON, and so with its quotes.
    right, wrong = digest_of(b'"blob"'), digest_of(b"other")
    for digest, status in [(wrong, 400), ("sha256:..", 400), (right, 201), (right, 200)]:
        with tallow.open(f"/api/blobs/{digest}", "blob") as response:
            assert response.status == status
    with pytest.raises(RuntimeError, match="400.*no blob"):
        tallow.timed("/api/create", {"model": "new", "files": {"new.gguf": wrong}})
    assert (kept_files(tmp_path), names(tallow)) == (before, {"base:latest", "tiny:latest"})


def test_ollamas_variables_apply_below_tallows_own_settings(weights, environment):
    variables = {
        "OLLAMA_KEEP_ALIVE": "0",
        "OLLAMA_ORIGINS": "https://a.example, https://*.b.example",
        "OLLAMA_CONTEXT_LENGTH": "96",
        "OLLAMA_NUM_PARALLEL": '"3"',
    }
    own = ["--keep-alive", "1h", "--allow-origin", "https://c.example", "-c", 80, "-np", 2]
    for flags, expected in [([], (96, 3, 0, 200)), (own, (80, 2, 1, 403))]:
        with serve(weights, *flags, environment=environment | variables) as server:
            props = server.timed("/props")[1]
            loaded = server.timed("/api/ps")[1]["models"]
            with server.open("/api/version", headers={"Origin": "https://x.b.example"}) as response:
                status = response.status
            assert (
                props["default_generation_settings"]["n_ctx"],
                props["total_slots"],
                len(loaded),
                status,
            ) == expected
            assert [f"using {name}" in server.log.read_text() for name in variables] == [not flags] * 4
