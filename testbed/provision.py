"""Provide the real servers and small real models that the demo and the tests use, fetching each once.

`python -m testbed.provision` fills the cache and prints the paths.
"""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

CLAUDE_CODE_VERSION = "2.1.358"
CODEX_VERSION = "0.177.4"
LLAMA_CPP_BUILD = "9222"
MCP_CONFORMANCE_VERSION = "0.2.0-alpha.12"
NODE_VERSION = "22.22.3"
OIDC_PROVIDER_VERSION = "9.16.1"
OLLAMA_VERSION = "0.24.0"
POSTGRESQL_VERSION = "18.6"
WHISPER_CPP_VERSION = "1.8.3"


def llama_server() -> Path:
    """The llama-server on PATH, or else conda-forge's CPU build."""
    return _program("llama-server", "llama.cpp", LLAMA_CPP_BUILD)


def ollama() -> Path:
    """The ollama on PATH, or else conda-forge's CPU build."""
    return _program("ollama", "ollama", OLLAMA_VERSION)


def whisper_server() -> Path:
    """The whisper-server on PATH, or else conda-forge's CPU build."""
    return _program("whisper-server", "whisper.cpp", WHISPER_CPP_VERSION, build="h*")


def promtool() -> Path | None:
    """The promtool on PATH, or else Debian's, unpacked so that no service is installed. conda-forge has none."""
    if on_path := shutil.which("promtool"):
        return Path(on_path)
    if not shutil.which("apt-cache"):
        return None
    prefix = cache_directory() / "promtool"
    if not prefix.exists():
        # Older releases have it in the server's package.
        names = ("promtool", "prometheus")
        known = [name for name in names if subprocess.run(["apt-cache", "show", name], capture_output=True).stdout]
        if not known:
            return None

        def unpack(staging: Path) -> None:
            _report(f"Unpacking Debian's {known[0]} into {prefix}")
            with TemporaryDirectory() as folder:
                subprocess.run(["apt-get", "download", known[0]], cwd=folder, stdout=sys.stderr, check=True)
                subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), staging], check=True)

        build_once(prefix, unpack)
    return prefix / "usr/bin/promtool"


def postgresql() -> Path:
    """The folder of conda-forge's PostgreSQL programs.

    They refuse to run as root and cannot be moved, so root keeps them where the user that it drops to can read them.
    """
    cache = Path("/var/cache/llm-audit-gateway") if os.geteuid() == 0 else cache_directory()
    return _installed(cache, "postgresql", POSTGRESQL_VERSION, "*")


def claude_code() -> Path:
    """Anthropic's build of Claude Code. One on PATH will not do, since the tests depend on its version."""
    modules = _npm_package("@anthropic-ai/claude-code", CLAUDE_CODE_VERSION)
    return min(modules.glob("@anthropic-ai/claude-code-*/claude"))


def codex() -> Path:
    """OpenAI's build of Codex."""
    return min(_npm_package("@openai/codex", CODEX_VERSION).glob("@openai/codex-*/vendor/*/bin/codex"))


def mcp_conformance() -> list[Path]:
    """The command of MCP's conformance suite, with a Node that is new enough for it."""
    modules = _npm_package("@modelcontextprotocol/conformance", MCP_CONFORMANCE_VERSION)
    node = _installed(cache_directory(), "nodejs", NODE_VERSION, "*") / "node"
    return [node, modules / "@modelcontextprotocol/conformance/dist/index.js"]


def oidc_provider() -> Path:
    """The `node_modules` that holds a real OpenID provider."""
    return _npm_package("oidc-provider", OIDC_PROVIDER_VERSION)


def node() -> Path:
    return _program("node", "nodejs", NODE_VERSION, build="*")


def small_model(pre_tokenizer: str = "smollm") -> Path:
    """SmolLM2-135M-Instruct as a GGUF file. gpt4all predates the `smollm` pre-tokenizer and needs `starcoder`."""
    target = cache_directory() / f"smollm2-135m-q8_0-{pre_tokenizer}.gguf"

    def convert(staging: Path) -> None:
        from testbed.models.smollm import REPOSITORY, make_model  # slow to import, and seldom needed

        _report(f"Downloading {REPOSITORY} (270 MB) and converting it to {target}")
        make_model(staging, pre_tokenizer)

    return build_once(target, convert)


def embedding_model() -> Path:
    """all-MiniLM-L6-v2 as a GGUF file. gpt4all makes embeddings only with a BERT model."""
    target = cache_directory() / "all-minilm-l6-v2-f16.gguf"

    def convert(staging: Path) -> None:
        from testbed.models.bert import REPOSITORY, make_embedding_model

        _report(f"Downloading {REPOSITORY} (90 MB) and converting it to {target}")
        make_embedding_model(staging)

    return build_once(target, convert)


def reranking_model() -> Path:
    """ms-marco-MiniLM-L6-v2 as a GGUF file."""
    target = cache_directory() / "ms-marco-minilm-l6-v2-f16.gguf"

    def convert(staging: Path) -> None:
        from testbed.models.bert import RERANKER, make_reranking_model

        _report(f"Downloading {RERANKER} (90 MB) and converting it to {target}")
        make_reranking_model(staging)

    return build_once(target, convert)


def whisper_model() -> Path:
    """whisper-tiny in whisper.cpp's format."""
    target = cache_directory() / "whisper-tiny-f16.bin"

    def convert(staging: Path) -> None:
        from testbed.models.whisper import REPOSITORY, make_whisper_model

        _report(f"Downloading {REPOSITORY} (150 MB) and converting it to {target}")
        make_whisper_model(staging)

    return build_once(target, convert)


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "llm-audit-gateway"


def build_once(target: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` make a file or directory under another name, so that `target` is either absent or whole."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = target.with_name(f"{target.name}.partial")
    lock = FileLock(f"{target}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _report(f"Waiting for another process to finish {target.name}")
        lock.acquire()
    try:
        if not target.exists():
            _remove(staging)  # a killed run had no chance to clean up
            build(staging)
            staging.rename(target)
    finally:
        _remove(staging)
        lock.release()
    return target


def _program(name: str, package: str, version: str, build: str = "cpu_*") -> Path:
    if on_path := shutil.which(name):
        return Path(on_path)
    return _installed(cache_directory(), package, version, build) / name


def _installed(cache: Path, package: str, version: str, build: str) -> Path:
    """The package's folder of programs."""
    prefix = cache / f"{package}-{version}"

    def install(staging: Path) -> None:
        _report(f"Installing {package} {version} from conda-forge into {prefix}")
        # Its own thread, because the caller's may already be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _install(f"{package} =={version} {build}", staging, prefix)).result()

    return build_once(prefix, install) / "bin"


def _npm_package(package: str, version: str) -> Path:
    """The `node_modules` that holds it, with its build for this platform. None of its scripts is run."""
    prefix = cache_directory() / f"{package.rpartition('/')[2]}-{version}"

    def install(staging: Path) -> None:
        npm = _program("npm", "nodejs", NODE_VERSION, build="*")
        _report(f"Installing {package} {version} from npm into {prefix}")
        options = ["--prefix", staging, "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        finds_node = os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(
            [npm, "install", *options, f"{package}@{version}"], env=finds_node, stdout=sys.stderr, check=True
        )

    return build_once(prefix, install) / "node_modules"


async def _install(specification: str, staging: Path, final_prefix: Path) -> None:
    import rattler

    packages = await rattler.solve(["conda-forge"], [specification], virtual_packages=rattler.VirtualPackage.detect())
    _report(f"Downloading {len(packages)} packages ({sum(package.size or 0 for package in packages) // 10**6} MB)")
    # Conda packages embed their location, which must be the one they have after the rename.
    await rattler.install(packages, staging, alternative_target_prefix=final_prefix)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    print(llama_server(), ollama(), whisper_server(), postgresql(), promtool(), claude_code(), codex(), sep="\n")
    print(*mcp_conformance())
    print(oidc_provider())
    print(small_model(), small_model("starcoder"), embedding_model(), reranking_model(), whisper_model(), sep="\n")
