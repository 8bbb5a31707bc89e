"""Runs a real Ollama on loopback, with its cloud turned off and the small models imported from their files."""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import contextmanager

from testbed.harness import free_port
from testbed.provision import embedding_model, ollama, small_model


@contextmanager
def running_ollama(home):
    """Yields its URL. It has `smollm` with a context of 512 tokens, and `minilm` for embeddings."""
    program, address = ollama(), f"127.0.0.1:{free_port()}"
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "512"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "serve"], env=env, **quiet) as process:
        try:
            url, deadline = f"http://{address}", time.monotonic() + 90
            while (status := _status(url)) is None:
                assert process.poll() is None and time.monotonic() < deadline, "ollama did not start"
                time.sleep(0.05)
            assert status["cloud"]["disabled"]
            for name, file in (("smollm", small_model()), ("minilm", embedding_model())):
                (home / "Modelfile").write_text(f'FROM "{file}"\nPARAMETER num_thread 1\n')
                subprocess.run([program, "create", name], cwd=home, env=env, check=True, capture_output=True)
            yield url
        finally:
            process.terminate()  # it then ends the runners of its models


def _status(url):
    try:
        with urllib.request.urlopen(f"{url}/api/status", timeout=5) as response:
            return json.load(response)
    except OSError:
        return None
