"""How each proxy is installed, configured and started."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.network import free_port
from bench.upstream import Mode

ROOT = Path(__file__).parent.parent
PEERS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-audit-gateway" / "peers"
PYTHON_PEERS = {
    "litellm": ("litellm[proxy]", "1.108.22"),
    "smg": ("smg", "1.13.0"),
    "vllm-router": ("vllm-router", "0.1.17"),
}
PORTKEY_VERSION = "1.15.2"
RELEASE_COMMIT = "373bd053b584396b40b6b2de2624c056a6da45ee"
RELEASE = Path(os.environ.get("RELEASE_VENV") or PEERS / f"release-{RELEASE_COMMIT[:7]}")
UV = [sys.executable, "-m", "uv", "--quiet"]
# They check no key, and some listen on every interface.
ONLY_IN_NAMESPACE = {"portkey", "smg", "vllm-router"}
UNREACHED_LIMITS = {
    "max_concurrency": 1000,
    "requests_per_minute": 10**9,
    "tokens_per_minute": 10**12,
    "budget": {"day": 10**6},
}


@dataclass
class Launch:
    command: list
    env: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)  # that its clients must send
    keeps_record: bool = False
    indexer: str | Path | None = None  # the Python whose code indexes that record
    ready_path: str | None = None  # answers 200 once it knows its upstream
    shortest_round: int = 0  # seconds
    seconds_to_settle: float = 0.3  # after the load, for the work that it put off


@dataclass(frozen=True)
class RunningUpstream:
    port: int
    mode: Mode

    @property
    def urls(self):
        return [f"http://{host}:{self.port}" for host in self.mode.hosts]


def gateway(folder, port, upstream, upstreams=2, keys=1, database="gateway.db", has_limits=False, settings=None):
    """With keys, lists, an alias, a price, a fallback, the whole record and the process log."""
    base = {"type": "openai", "url": f"{upstream.urls[0]}/v1", "api_key": "sk-upstream"}
    others = [base | {"name": f"other-{number}", "allow": [f"other-{number}-*"]} for number in range(upstreams - 1)]
    model = {"name": "behind", "price": {"input": 0.05, "output": 0.25}}
    main = base | {"type": upstream.mode.type, "models": {"chat": model}}
    if len(upstream.urls) > 1:
        main["pool"] = "main"
    members = [main | {"name": f"main-{number}", "url": f"{url}/v1"} for number, url in enumerate(upstream.urls)]
    config = {
        "listen": f"127.0.0.1:{port}",
        "audit": {"database": database},
        "routing": {"fallbacks": {"chat": ["other-0-chat"]}},
        "keys": [
            {"name": f"key-{number}", "key": f"sk-bench-{number}", "allow": ["chat*", "other-*"], "deny": ["*-70b"]}
            for number in range(keys)
        ],
        "upstreams": [*others, *members],
    }
    headers = {}
    if upstream.mode.has_tools:
        config["mcp_servers"] = [{"name": "tools", "url": f"{upstream.urls[0]}/mcp/tools", "deny": ["delete_*"]}]
        config["mcp_servers"][0]["headers"] = {"Authorization": "Bearer the-servers-token"}
        config["keys"] = [key | {"mcp": ["tools/*"]} for key in config["keys"]]
        headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}
    for name, value in (settings or {}).items():
        config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
    if has_limits:
        config["upstreams"][-1]["max_concurrency"] = UNREACHED_LIMITS["max_concurrency"]
        config["keys"] = [key | UNREACHED_LIMITS for key in config["keys"]]
    (folder / "config.yaml").write_text(json.dumps(config, indent=1))
    command = [sys.executable, "-m", "gateway", "serve", "--config", folder / "config.yaml"]
    is_indexed = config["audit"].get("search_index", True)
    return Launch(command, headers=headers, keeps_record=True, indexer=sys.executable if is_indexed else None)


def release(folder, port, upstream, **options):
    """The last release, with the same file. Its own script starts it, since `python -m` would find this checkout."""
    command = [RELEASE / "bin" / "gateway", "serve", "--config", folder / "config.yaml"]
    launch = gateway(folder, port, upstream, **options)
    return replace(launch, command=command, env={"PYTHONPATH": ""}, indexer=RELEASE / "bin" / "python")


def bare(folder, port, upstream):
    return Launch([sys.executable, "-m", "bench.bare_relay", port, upstream.port], seconds_to_settle=0.1)


def nginx(folder, port, upstream):
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    user = "user root;" if os.geteuid() == 0 else ""  # a namespace has no other user to hand the folder to
    servers = "".join(f"server {host}:{upstream.port};" for host in upstream.mode.hosts)
    (folder / "nginx.conf").write_text(f"""
        {user} daemon off; master_process off; pid {folder}/nginx.pid;
        events {{ worker_connections 1024; }}
        http {{
            access_log off; {temporary}
            keepalive_requests 1000000; client_body_buffer_size 1m;
            upstream model {{ {servers} keepalive 128; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection "";
                    proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;
                }}
            }}
        }}""")
    return Launch(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"], seconds_to_settle=0.1)


def litellm(folder, port, upstream):
    """With a master key and no database, so it keeps no record."""
    models = [{"model": "openai/behind", "api_base": f"{url}/v1", "api_key": "sk-upstream"} for url in upstream.urls]
    config = {
        "model_list": [{"model_name": "chat", "litellm_params": model} for model in models],
        "general_settings": {"master_key": "sk-bench-0"},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    program = program_of("litellm")
    command = [program, "--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", port]
    return Launch(command, {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}, shortest_round=4)  # a reply can take 2 s


def portkey(folder, port, upstream):
    """It has no keys and keeps no record. It listens on every interface, so it runs only in a network namespace."""
    script = PEERS / f"portkey-{PORTKEY_VERSION}" / "node_modules/@portkey-ai/gateway/build/start-server.js"
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream.urls[0]}/v1"}
    command = ["node", script, f"--port={port}", "--headless"]
    return Launch(command, {"NODE_ENV": "production"}, headers, shortest_round=2)  # its compiler warms up slowly


def smg(folder, port, upstream):
    return rust_router("smg", port, upstream, "--disable-tokenizer-autoload")


def vllm_router(folder, port, upstream):
    return rust_router("vllm-router", port, upstream)


def rust_router(name, port, upstream, *flags):
    """It has no keys and keeps no record. Its process log and its metrics are on, as they are by default."""
    command = [program_of(name).with_name("python"), "-m", f"{name.replace('-', '_')}.launch_router", *flags]
    command += ["--host", "127.0.0.1", "--port", port, "--policy", "round_robin", "--worker-urls", *upstream.urls]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return Launch(command, ready_path="/readiness", seconds_to_settle=0.1)


def program_of(name):
    _, version = PYTHON_PEERS[name]
    return PEERS / f"{name}-{version}" / "bin" / name


def install_release():
    """From this repository's history, with the dependencies that the release had locked."""
    lock = subprocess.run(["git", "show", f"{RELEASE_COMMIT}:requirements.lock"], cwd=ROOT, stdout=subprocess.PIPE)
    if lock.returncode:
        sys.exit(f"The comparison needs a git clone that has commit {RELEASE_COMMIT}. Try `git fetch --unshallow`.")
    subprocess.run([*UV, "venv", "--clear", "--python", sys.executable, RELEASE], check=True)
    source = f"git+{ROOT.resolve().as_uri()}@{RELEASE_COMMIT}"
    subprocess.run([*UV, "pip", "install", "-p", RELEASE, "--constraint", "-", source], input=lock.stdout, check=True)


def install_peers(names):
    if "release" in names and not (RELEASE / "bin" / "gateway").exists():
        if os.environ.get("RELEASE_VENV"):
            sys.exit(f"RELEASE_VENV must name a virtual environment with the gateway, and {RELEASE} has none.")
        install_release()
    for name, (requirement, version) in PYTHON_PEERS.items():
        if name in names and not program_of(name).exists():
            environment = program_of(name).parent.parent
            subprocess.run([*UV, "venv", "--clear", "--python", sys.executable, environment], check=True)
            subprocess.run([*UV, "pip", "install", "-p", environment, f"{requirement}=={version}"], check=True)
    package = PEERS / f"portkey-{PORTKEY_VERSION}"
    if "portkey" in names and not (package / "package-lock.json").exists():
        options = ["--prefix", package, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", *options, f"@portkey-ai/gateway@{PORTKEY_VERSION}"], check=True)


CONTENDERS = {
    start.__name__.replace("_", "-"): start
    for start in (bare, gateway, release, nginx, smg, vllm_router, litellm, portkey)
}
