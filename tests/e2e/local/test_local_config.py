"""The settings of launched upstreams, and the examples in docs/guides/local-models.md."""

import re
import subprocess
import sys

import pytest
import yaml

from gateway.config.load import ConfigError
from gateway.local.settings import LAUNCH_SETTINGS
from gateway.server.configuration import parse_config
from testbed.harness import ROOT, run_command

EXAMPLES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/local-models.md").read_text(), re.DOTALL)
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


def test_every_launch_setting_is_documented():
    page = (ROOT / "docs/guides/local-models.md").read_text()
    assert [name for name in sorted(LAUNCH_SETTINGS) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("rest", "line", "problem"),
    [
        ("type: llamacpp\n  launch: {}", 6, "models.m.dtype: does not apply to this type of upstream"),
        ("type: gpt4all", 6, "models.m.dtype: does not apply to this type of upstream"),
        ("type: gpt4al", 7, "type: is not a type of upstream; did you mean 'gpt4all'?"),
    ],
)
def test_a_misplaced_setting_is_reported_at_its_line_though_the_type_comes_later(tmp_path, rest, line, problem):
    text = f"upstreams:\n- name: u\n  models:\n    m:\n      file: m.gguf\n      dtype: float16\n  {rest}\n"
    with pytest.raises(ConfigError) as caught:
        parse_config(text.encode(), "config.yaml", tmp_path)
    assert caught.value.problems == [(line, f"upstreams[0].{problem}")]


def test_another_types_setting_may_be_null(tmp_path):
    text = document("openai", {"file": None, "dtype": None}, launch=None, url="http://127.0.0.1:1")
    assert parse_config(text.encode(), "config.yaml", tmp_path).upstreams[0].models["m"].name == "m"


def test_a_file_without_launch_imports_nothing_for_it(tmp_path):
    text = document("llamacpp", {"name": "other"}, launch=None, url="http://127.0.0.1:1")
    program = f"""
import pathlib, sys
from gateway.server.configuration import parse_config
parse_config({text.encode()!r}, "config.yaml", pathlib.Path())
print("gateway.local" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False\n"


def test_check_probe_looks_for_the_file_and_starts_nothing(tmp_path):
    launch = {"command": [sys.executable, "-c", "open('started', 'w')"]}
    (tmp_path / "config.yaml").write_text(document("llamacpp", FILE, launch=launch))
    missing = run_command("check", "--probe", cwd=tmp_path)
    assert missing.returncode != 0
    assert "lacks the file m.gguf" in missing.stdout + missing.stderr
    (tmp_path / "m.gguf").touch()
    assert run_command("check", "--probe", cwd=tmp_path).returncode == 0
    assert not (tmp_path / "started").exists()
