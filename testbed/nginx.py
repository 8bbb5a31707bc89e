"""Runs a real nginx on loopback, with the settings that deploy/ has for several gateways."""

import subprocess
from contextlib import asynccontextmanager

from testbed.harness import ROOT, free_port, is_listening, until

SETTINGS = (ROOT / "deploy" / "nginx-cluster.conf").read_text()


@asynccontextmanager
async def running_balancer(folder, addresses):
    """Yields the URL of an nginx in front of three gateways, each given as HOST:PORT."""
    port = free_port()
    settings = SETTINGS.replace("listen 4000", f"listen 127.0.0.1:{port}")
    for number, address in zip((1, 2, 3), addresses, strict=True):
        settings = settings.replace(f"gateway-{number}:4000", address)
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}}\nhttp {{ access_log off; {folders}\n{settings} }}"
    )
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]) as process:
        try:
            await until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
