"""`init`, `check`, `key new`, `serve` with flags, and the installed wheel."""

import re
import shutil
import subprocess
import sys
import sysconfig

import yaml

from testbed.harness import ROOT, GatewayProcess, free_port, run_command
from testbed.scripted import ANSWER


def test_init_writes_a_valid_file_and_never_overwrites(tmp_path):
    assert run_command("init", cwd=tmp_path).returncode == 0
    assert "is valid: 1 upstream" in run_command("check", cwd=tmp_path).stdout
    (tmp_path / "config.yaml").write_text("mine")
    again = run_command("init", cwd=tmp_path)
    assert again.returncode == 1
    assert "already exists" in again.stderr
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_mistakes_give_one_message(tmp_path):
    for arguments, words in [
        (["serve"], "`gateway init` writes"),
        (["serve", "--llamacpp", "localhost:8080"], "--llamacpp url: must be an http"),
        (["serve", "--llamacpp", "http://127.0.0.1:1", "--listen", "0.0.0.0:1"], "without keys"),
        (["serve", "--upstream", "grok"], "did you mean 'groq'?"),
        (["serve", "--upstream", "azure"], "--upstream azure: needs `url`"),
        (["serve", "--llamacpp", "http://127.0.0.1:1", "--watch"], "not both"),
    ]:
        result = run_command(*arguments, cwd=tmp_path)
        assert result.returncode == 1
        assert words in result.stderr
        assert len(result.stderr.splitlines()) == 1


def test_check_warns_of_settings_without_effect(tmp_path):
    upstream = {"name": "gpu", "type": "llamacpp", "url": "http://gpu.example", "models": {"a": {"template": "chatml"}}}
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"upstreams": [upstream], "routing": {"fallbacks": {"a": "b"}}})
    )
    assert run_command("check", cwd=tmp_path).stdout.splitlines()[1:] == [
        "Warning: no upstream serves the fallback 'b'.",
        "Warning: the `template` of 'a' is not used, since 'gpu' applies its own.",
    ]


def test_check_warns_of_models_that_a_budget_passes_over(tmp_path):
    price = {"input": 1}
    cloud = {"name": "cloud", "type": "openai", "url": "http://cloud.example", "allow": ["gpt-*", "o?", "old-*"]}
    cloud |= {"deny": "old-*", "prices": {"gpt-4*": price}, "models": {"paid": {"price": price}, "bare": "behind"}}
    own = {"name": "own", "type": "vllm", "url": "http://own.example", "private": True}
    rules = {
        "any": {},
        "mini": {"allow": "*-mini"},
        "priced": {"allow": ["gpt-4o*", "paid"]},
        "inside": {"private_only": True},
        "unlimited": {"budget": None},
    }
    keys = [{"name": name, "key": f"secret-{name}", "budget": {"day": 1}} | rule for name, rule in rules.items()]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"upstreams": [cloud, own], "keys": keys}))
    assert run_command("check", cwd=tmp_path).stdout.splitlines()[1:] == [
        f"Warning: under the budget of key '{key}', 'cloud' is passed over for what has no price there: {models}."
        " Give each a `price`, or set `private: true` if the upstream is your own."
        for key, models in (("any", "'bare', 'gpt-*', 'o?'"), ("mini", "'gpt-*-mini'"))
    ]


def test_help_lists_every_command():
    listed = re.findall(r"^  ([\w-]+) ", run_command("--help").stdout.partition("Commands:")[2], re.MULTILINE)
    assert " ".join(listed) == (
        "init check key user serve dashboard alert route prices mcp pull logs show usage export sql batch replay"
        " migrate prune erase backup verify reseal copy-log"
    )


async def test_a_new_key_opens_the_gateway(start_gateway, scripted):
    output = run_command("key", "new", "yes: #1").stdout
    secret, entry = re.search(r"sk-gw-\S+", output)[0], output[output.index("keys:") :]
    assert secret not in entry
    gateway = await start_gateway((await scripted()).config(), **yaml.safe_load(entry))
    assert (await gateway.chat(key=secret)).text == ANSWER
    assert (await gateway.row())["key_name"] == "yes: #1"


async def test_serve_without_a_file(start_gateway, scripted):
    upstream = await scripted()
    arguments = ["--openai", f"{upstream.url}/v1/", "--listen", "127.0.0.1:0"]
    gateway = await start_gateway(arguments=arguments, env={"OPENAI_API_KEY": "sk-from-env"})
    assert (await gateway.chat()).text == ANSWER
    assert upstream.requests[0].headers["Authorization"] == "Bearer sk-from-env"
    assert (await gateway.row())["upstream"] == "openai"


async def test_serve_with_upstreams_of_any_type(start_gateway, scripted):
    upstream = await scripted()
    urls = (f"http://127.0.0.1:{free_port()}/v1", f"{upstream.url}/v1?a=b")
    arguments = [*(f"--upstream=groq={url}" for url in urls), "--listen", "127.0.0.1:0"]
    gateway = await start_gateway(arguments=arguments, env={"GROQ_API_KEY": "only-for-its-own-address"})
    assert (await gateway.chat()).headers["x-gateway-upstream"] == "groq-2"
    assert upstream.requests[0].path == "/v1/chat/completions?a=b"
    assert "Authorization" not in upstream.requests[0].headers


async def test_a_port_in_use_is_named(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    second = await gateway.command("serve", "--listen", gateway.url.removeprefix("http://"))
    assert second.returncode == 1
    assert "Address already in use" in second.stderr
    assert "Traceback" not in second.stderr


async def test_check_probe(start_gateway, llama_url):
    absent = {"name": "absent", "type": "openai", "url": f"http://127.0.0.1:{free_port()}"}
    gateway = await start_gateway({"name": "real", "type": "llamacpp", "url": f"{llama_url}/v1/"}, absent)
    result = await gateway.command("check", "--probe")
    assert result.returncode == 1
    assert "ok      real  slots 2, context_length 1024, tools false" in result.stdout
    assert "FAILED  absent  could not be reached (connection refused)" in result.stdout


async def test_the_wheel_serves_outside_the_checkout(tmp_path, scripted):
    source, target = tmp_path / "source", tmp_path / "installed"
    for name in ("gateway", "migrations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", target, *tmp_path.glob("*.whl")], check=True)
    shipped = {path.relative_to(target) for path in target.glob("gateway/**/*")}
    assert {path.relative_to(source) for path in source.glob("gateway/**/*") if path.is_file()} <= shipped
    # Without `site`, the dependencies are importable but the editable install of this checkout is not.
    env = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    command = [sys.executable, "-S", target / "bin" / "gateway"]
    gateway = GatewayProcess(tmp_path, {"upstreams": [(await scripted()).config()]}, env=env, command=command)
    try:
        await gateway.start()
        assert (await gateway.chat()).text == ANSWER
        assert (await gateway.row())["response_text"] == ANSWER
    finally:
        await gateway.close()
