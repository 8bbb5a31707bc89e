"""How many tokens a request reserves."""

import pytest

from gateway.core.operation import operation_for

TEXT = {"type": "text", "text": "abcd"}
ATTACHMENTS = [{"type": kind, kind: {}} for kind in ("image_url", "input_audio", "file")]
SCHEMA = {"name": "x" * 389}  # 400 bytes as JSON


def chat(*parts, **fields):
    return {"messages": [{"role": "user", "content": [TEXT, *parts]}]} | fields


@pytest.mark.parametrize(
    ("kind", "body", "estimated", "reserved"),
    [
        ("embedding", {"input": ["abcd", "abcde"]}, 3, 3),
        ("embedding", {"input": [50_000] * 7}, 7, 7),
        ("embedding", {"input": [[5] * 1000, [5] * 10]}, 1010, 1010),
        ("completion", {"prompt": [[5] * 3, [5] * 4], "suffix": "abcd" * 10}, 7, 27),
        ("chat", chat(), 5, 5),
        ("chat", chat(*ATTACHMENTS), 5, 5 + 3 * 1600),
        ("chat", chat(tools=[SCHEMA]), 106, 106),
        ("chat", chat(functions=[SCHEMA]), 5, 106),
        ("chat", chat(response_format=SCHEMA), 5, 105),
    ],
)
def test_a_prompt_reserves_for_more_than_its_text(kind, body, estimated, reserved):
    operation = operation_for(kind)
    assert (operation.estimate_prompt_tokens(body), operation.likely_prompt_tokens(body)) == (estimated, reserved)


@pytest.mark.parametrize(
    ("body", "context_length", "reserved"),
    [
        ({"max_tokens": 100, "n": 3}, None, 300),
        ({"max_tokens": 10**9}, None, 131_072),
        ({"max_tokens": 10**9, "n": 2}, 8192, 16_384),
        ({"max_tokens": 10**9, "n": 2}, 200_000, 200_000),
        ({"n": 10**9}, 8192, 131_072),
    ],
)
def test_an_answer_reserves_no_more_than_a_model_could_write(body, context_length, reserved):
    assert operation_for("chat").likely_answer_tokens(body, context_length) == reserved
