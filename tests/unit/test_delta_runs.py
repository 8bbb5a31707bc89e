"""Reading a run of Anthropic's deltas at once gives what reading each would."""

import json

import pytest

from gateway.upstreams.anthropic.reply import DeltaRun


def frame(text, kind="text", index=0, end=b"}", **more):
    event = {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", kind: text} | more}
    return b"event: content_block_delta\ndata: " + json.dumps(event, separators=(",", ":")).encode()[:-1] + end


@pytest.mark.parametrize("kind", ["text", "thinking"])
def test_a_run_says_what_its_frames_say(kind):
    frames = [b"event: ping", frame("a\n", kind), frame('"é', kind, end=b"    }"), frame("c", kind, index=1)]
    assert DeltaRun.at(frames, 0) is None
    run = DeltaRun.at(frames, 1)
    assert (run.length, run.event["index"], run.event["delta"]) == (2, 0, {"type": f"{kind}_delta", kind: 'a\n"é'})


@pytest.mark.parametrize(
    "odd", [frame(1), frame("b", citation=1), frame("b", end=b""), frame("b", end=b"}," + frame("c").split(b" ")[-1])]
)
def test_frames_that_say_more_or_less_than_a_text_are_left_to_the_parser(odd):
    assert DeltaRun.at([frame("a"), odd], 0) is None
