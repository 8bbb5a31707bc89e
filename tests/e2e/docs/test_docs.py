"""The README, the example file and the reference pages say what the product does."""

import re
import subprocess
import sys

import msgspec
import pytest

from gateway.config import schema
from gateway.server.configuration import load_config, parse_config
from testbed.harness import ROOT, GatewayProcess
from testbed.scripted import reply

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_example_file_is_valid_and_shows_the_defaults(monkeypatch):
    for name in ("ADMIN_KEY", "SUPPORT_KEY", "OPENROUTER_API_KEY", "REPLICATE_API_TOKEN"):
        monkeypatch.setenv(name, f"secret-of-{name}")
    example, _ = load_config(ROOT / "config.example.yaml")
    shortest = parse_config(blocks("docs/reference/configuration.md", "yaml")[0].encode(), "page", ROOT)
    assert msgspec.structs.replace(example, keys=None, upstreams=shortest.upstreams) == shortest


def test_every_setting_is_documented():
    paths = ("reference/configuration.md", "reference/limits.md", "guides/guards.md", "guides/local-models.md")
    pages = "".join((ROOT / "docs" / path).read_text() for path in paths)
    names = {name for section in schema.Section.__subclasses__() for name in section.__struct_fields__}
    assert [name for name in sorted(names) if not re.search(rf"`[\w.]*\b{name}\b", pages)] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_index_lists_every_page():
    docs = ROOT / "docs"
    index = (docs / "README.md").read_text()
    assert [page for page in docs.glob("*/*.md") if f"({page.relative_to(docs)})" not in index] == []


def test_the_pages_that_the_code_names_exist():
    sources = [ROOT / "config.example.yaml", *(ROOT / "deploy").iterdir()]
    sources += [file for folder in ("gateway", "bench", "testbed") for file in (ROOT / folder).rglob("*.py")]
    named = {path for file in sources for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


async def test_the_readme_as_a_newcomer_follows_it(start_gateway, llama_url):
    [script] = [block for block in blocks("README.md", "sh") if "gateway serve" in block]
    serve = re.search(r"gateway serve (--llamacpp) \S+", script)
    gateway = await start_gateway(arguments=[serve[1], llama_url, "--listen", "127.0.0.1:0"])
    ask, query = script[script.index("curl") :].replace("http://127.0.0.1:4000", gateway.url).split("gateway sql")
    assert "Paris" in subprocess.check_output(["bash", "-c", ask], text=True)
    await gateway.row()
    command = f"{sys.executable} -m gateway sql {query}"
    assert "Paris" in subprocess.check_output(["bash", "-c", command], cwd=gateway.folder, text=True)


def test_the_readmes_file_is_valid(monkeypatch):
    for name in ("SUPPORT_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, f"secret-of-{name}")
    config = parse_config(blocks("README.md", "yaml")[0].encode(), "README.md", ROOT)
    assert [upstream.private for upstream in config.upstreams] == [True, True, False]


async def test_the_architecture_pages_upstream_and_dialect_work(tmp_path, scripted):
    examples = "\n".join(blocks("docs/internals/architecture.md", "python"))
    (tmp_path / "extended.py").write_text(f"""{examples}
from gateway import cli, dialects, upstreams
upstreams.TYPES["say"] = "__main__:Say"
dialects.ROUTES["/ask"] = Ask
cli.main()
""")
    upstream = await scripted(default=reply({"text": "Said."}))
    config = {"upstreams": [upstream.config(type="say")]}
    gateway = GatewayProcess(tmp_path, config, command=[sys.executable, "extended.py"])
    try:
        await gateway.start()
        assert (await gateway.post("/ask", {"model": "chat", "question": "Well?"})).json == {"answer": "Said."}
        assert (upstream.requests[0].path, upstream.requests[0].body) == ("/say", {"text": "user: Well?"})
        streamed = await gateway.chat(stream=True, seed=1)
        assert (streamed.text, streamed.headers["x-gateway-dropped-params"]) == ("Said.", "seed")
    finally:
        await gateway.close()
