"""What the tests of launched servers share. As a program, it is a server as unruly as a real one can be."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
SIMULATOR = Path(__file__).parents[2] / "testbed" / "simulators" / "tgi.py"


def family_of(gateway):
    return psutil.Process(gateway.process.pid).children(recursive=True)


def servers_of(gateway):
    """The engines' processes: the children of the watchdogs."""
    servers = []
    for watchdog in psutil.Process(gateway.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            servers += watchdog.children()
    return servers


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def port_of(server):
    arguments = server.cmdline()
    return arguments[arguments.index("--port") + 1]


async def states_of(gateway):
    return {model["id"]: model["state"] for model in (await gateway.get("/v1/models")).json["data"]}


class Fragile(BaseHTTPRequestHandler):
    """A llama-server with one slot, which prints its prompts and is killed by one. Only the close ends its replies."""

    slot = threading.Lock()

    def do_GET(self):
        self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"total_slots": 1}')

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        print("prompt:", prompt, flush=True)
        if not self.slot.acquire(blocking=False):
            self.send_error(429)
            return
        self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\ndata: {"choices": [{"text": "a"}]}\n\n')
        while Path("hold").exists():
            time.sleep(0.02)
        if prompt == "fatal":
            os._exit(3)
        self.slot.release()
        self.wfile.write(b'data: {"choices": [{"text": "", "finish_reason": "stop"}]}\n\n')


def main():
    if "--model" in sys.argv:
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Fragile).serve_forever()
    key = os.environ["TGI_ROUTER_API_KEY"]
    print("\x1b[31mArgs\x1b[0m", key, os.environ.get("HF_TOKEN"), flush=True)
    if "acme/broken" in sys.argv:
        sys.exit("x" * 100_000 + f"\nCUDA out of memory, key {key}, {os.environ.get('HF_TOKEN')}")
    # Like one of TGI's shards, it has a process group of its own.
    subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(120)"], start_new_session=True)
    while Path("hold").exists():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(0.02)
    os.execv(sys.executable, [sys.executable, SIMULATOR, *sys.argv[1:]])


if __name__ == "__main__":
    main()
