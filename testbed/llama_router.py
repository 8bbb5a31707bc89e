"""Runs a real llama-server in router mode, on loopback."""

import configparser
import os
import subprocess
import time
from contextlib import contextmanager

from testbed.harness import _answers, free_port
from testbed.provision import llama_server


@contextmanager
def running_llama_router(folder, presets):
    """`presets` has each model's flags, by its name. Yields the URL."""
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_dict(presets)
    with (folder / "presets.ini").open("w") as file:
        parser.write(file)
    port = free_port()
    command = [llama_server(), "--models-preset", folder / "presets.ini", "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"LLAMA_CACHE": str(folder)}  # it would also offer whatever is in the user's cache
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, **quiet) as process:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 90
            while not _answers(f"{url}/health"):
                assert process.poll() is None and time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.05)
            yield url
        finally:
            process.terminate()  # it then ends the servers of its models
