"""The fuzzer: every target for a few seeded inputs, and its own ability to notice a fault."""

import json

import pytest
from click.testing import CliRunner

from gateway.dialects.openai import ChatCompletions
from testbed.fuzz.__main__ import main
from testbed.fuzz.targets import TARGETS, draw
from testbed.fuzz.watch import fault_of

RUNS = 40
WITHOUT_A_REPLY = {"sse", "config", "gguf", "tool-calls"}
NEVER = 100  # seconds of CPU: a stall is a matter of speed, which no test times


@pytest.mark.parametrize("target", TARGETS)
def test_seeded_inputs_cause_no_fault_and_end_in_more_than_one_way(target):
    replies = []
    for number in range(RUNS):
        work = draw(target, 0, number)[1]
        fault = fault_of(lambda work=work: replies.append(work()), NEVER)
        assert fault is None, f"input {number}: {fault.trace}"
    # Otherwise the seeds have gone stale, and every input ends at the same early check.
    assert target in WITHOUT_A_REPLY or 0 < sum(map(is_answered, replies)) < RUNS


def is_answered(reply):
    return reply.status == 200 and b'"status":"failed"' not in reply.body


def test_a_500_is_found_saved_and_replayed(monkeypatch, tmp_path):
    replay = ["--replay", str(tmp_path / "chat-0-0.json")]
    with monkeypatch.context() as broken:
        broken.setattr(ChatCompletions, "__init__", lambda self, request_id: 1 / 0)
        found = CliRunner().invoke(main, ["chat", "--seconds", "0.1", "--out", str(tmp_path)])
        assert found.exit_code == 1 and "ZeroDivisionError in pipeline/request.py" in found.output
        assert json.loads((tmp_path / "chat-0-0.json").read_text())["case"]["route"] == "/v1/chat/completions"
        assert "ZeroDivisionError" in CliRunner().invoke(main, replay).output
    assert CliRunner().invoke(main, replay).output == "No fault.\n"


def test_work_that_never_ends_is_a_fault():
    def spin():
        while True:
            pass

    assert fault_of(spin, stall_seconds=0.01).kind.startswith("Stall")
