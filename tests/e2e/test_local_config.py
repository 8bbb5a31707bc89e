"""The settings of launched upstreams, and the examples in docs/local-models.md."""

import re
import sys

import pytest
import yaml

from gateway.config.load import ConfigError, parse_config
from testbed.harness import ROOT, run_command

EXAMPLES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "local-models.md").read_text(), re.DOTALL)
FILE = {"file": "m.gguf"}


def document(kind, model, **settings):
    return yaml.safe_dump({"upstreams": [{"name": "u", "type": kind, "launch": {}, "models": {"m": model}} | settings]})


def test_the_documented_examples_load_as_private_upstreams(tmp_path):
    upstreams = [parse_config(example.encode(), "example", tmp_path).upstreams[0] for example in EXAMPLES]
    assert [(each.type, each.private) for each in upstreams] == [("llamacpp", True), ("tgi", True), ("gpt4all", True)]
    small = upstreams[0].models["small"]
    assert (small.file, small.args) == (tmp_path / "models" / "small.gguf", ("--parallel", "2"))
    assert upstreams[0].launch.directory == tmp_path


@pytest.mark.parametrize(
    ("kind", "model", "settings", "problem"),
    [
        ("tgi", {}, {}, "m: needs `model_id`"),
        ("tgi", {"model_id": "a", "dtype": "float16", "quantize": "awq"}, {}, "dtype: cannot be used with `quantize`"),
        (
            "tgi",
            {"model_id": "a", "max_input_tokens": 8, "max_total_tokens": 8},
            {},
            "must be below `max_total_tokens`",
        ),
        ("tgi", {"model_id": "a"} | FILE, {}, "file: does not apply"),
        ("llamacpp", "name", {}, "m: needs `file`"),
        ("llamacpp", FILE | {"sha256": "abc"}, {}, "must be 64 hexadecimal digits"),
        ("llamacpp", FILE | {"download_url": "file:///m.gguf"}, {}, "must be an http"),
        ("llamacpp", FILE | {"args": ["--host=0.0.0.0"]}, {}, "is chosen by the gateway"),
        ("llamacpp", FILE | {"args": ["--threads", 2], "threads": 1}, {}, "is already given by `threads`"),
        ("llamacpp", FILE | {"args": ["--hf-token", "hf_x"]}, {}, "set HF_TOKEN in `launch.env`"),
        ("llamacpp", FILE | {"args": ["a\0"]}, {}, "NUL"),
        ("llamacpp", {"file": "a\0"}, {}, "NUL"),
        ("llamacpp", FILE, {"launch": {"env": {"A=B": "c"}}}, "is not the name of a variable"),
        ("llamacpp", FILE, {"url": "http://127.0.0.1:1"}, "url: cannot be used where"),
        ("llamacpp", FILE, {"allow": ["*"]}, "only those in `models`"),
        ("llamacpp", FILE, {"models": {}}, "needs `models`"),
        ("llamacpp", FILE, {"models": {name: FILE | {"md5": name * 32} for name in "ab"}}, "md5: differs"),
        ("llamacpp", FILE, {"launch": None, "url": "http://127.0.0.1:1"}, "no effect unless the upstream has `launch`"),
        ("gpt4all", FILE | {"args": ["-x"]}, {}, "args: does not apply"),
        ("openai", FILE, {}, "works only with the types llamacpp, tgi, gpt4all"),
    ],
)
def test_a_mistake_is_named(tmp_path, kind, model, settings, problem):
    with pytest.raises(ConfigError, match=re.escape(problem)):
        parse_config(document(kind, model, **settings).encode(), "config.yaml", tmp_path)


def test_check_probe_looks_for_the_file_and_starts_nothing(tmp_path):
    launch = {"command": [sys.executable, "-c", "open('started', 'w')"]}
    (tmp_path / "config.yaml").write_text(document("llamacpp", FILE, launch=launch))
    missing = run_command("check", "--probe", cwd=tmp_path)
    assert missing.returncode != 0
    assert "lacks the file m.gguf" in missing.stdout + missing.stderr
    (tmp_path / "m.gguf").touch()
    assert run_command("check", "--probe", cwd=tmp_path).returncode == 0
    assert not (tmp_path / "started").exists()
