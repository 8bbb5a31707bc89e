"""`scripts/demo`, as a newcomer runs it."""

import json
import re
import shlex
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[3]
DEMO = ROOT / "scripts" / "demo"


def line_with(text, output):
    return shlex.split(next(line for line in output.splitlines() if text in line))


def test_once_answers_shows_the_row_and_leaves_a_log_to_query(tmp_path):
    result = subprocess.run([DEMO, "--once", "--directory", tmp_path / "a b"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    answer, _, row = result.stdout.partition("Its row")
    assert "Paris" in answer
    assert re.search(r"response_text +.*Paris", row)
    assert line_with("outcome ", row) == ["outcome", "ok"]
    query = [*line_with(" sql ", row), "--format", "csv"]
    assert "Paris" in subprocess.run(query, cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_it_keeps_serving_until_ctrl_c_and_then_leaves_nothing_running(tmp_path):
    command = [sys.executable, "-m", "testbed.demos.first_request", "--directory", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output and (line := demo.stdout.readline()):
                output += line
            _, url, *_, body = line_with("curl ", output)
            request = urllib.request.Request(url, json.dumps(json.loads(body) | {"max_tokens": 4}).encode())
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                assert json.load(reply)["choices"][0]["message"]["content"]
            family = psutil.Process(demo.pid).children(recursive=True)
            assert "llama-server" in [process.name() for process in family]
            demo.send_signal(signal.SIGINT)
            assert demo.wait(20) == 0
        finally:
            demo.kill()
    assert psutil.wait_procs(family, timeout=10)[1] == []


def test_a_real_server_is_killed_in_mid_answer_and_another_finishes():
    result = subprocess.run([sys.executable, "-m", "testbed.demos.resume"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"\w.* \[kill -9\].*\w.*The second server took over", result.stdout, re.DOTALL)
