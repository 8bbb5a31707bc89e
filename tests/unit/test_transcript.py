"""The one reading of a stored message that `gateway show` and the dashboard share."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.cli.transcript import paragraphs_of
from gateway.dashboard.excerpts import shown
from gateway.dialects import dialect_at
from gateway.transcripts.messages import Message, Part, read_choices, read_message, readable_arguments
from gateway.transcripts.request import untranslated

FIELDS = ["role", "content", "text", "type", "url", "image_url", "refusal", "tool_calls", "function", "function_call"]
FIELDS += ["source", "input", "messages", "system", "tools"]
WORDS = ["", "hi", "image_url", "data:,A", "tool_use", "tool_result"]
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=5),
)


def test_every_kind_of_part():
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in ("https://a.test/b", "data:image/png;,AA")]
    stored = {
        "role": "assistant",
        "name": "ann",
        "reasoning_content": "Hmm",
        "content": [{"type": "text", "text": "Look"}, *pictures],
        "refusal": "No",
        "tool_calls": [{"id": "call_1", "custom": {"name": "shell", "input": "ls"}}],
        "function_call": {"name": "pay", "arguments": "{}"},
    }
    parts = [
        Part("reasoning", "Hmm"),
        Part("text", "Look"),
        Part("attachment", "https://a.test/b", "image_url"),
        Part("attachment", "", "image_url", media_type="image/png", size=28),
        Part("refusal", "No"),
        Part("tool_call", "ls", "shell", "call_1"),
        Part("function_call", "{}", "pay"),
    ]
    assert read_message(stored) == Message("assistant", parts, name="ann")


def test_a_completion_reads_as_a_message_and_embeddings_do_not():
    assert read_choices({"choices": [{"text": "Once"}]}) == [Message("assistant", [Part("text", "Once")])]
    assert read_choices({"data": []}) is None


def test_arguments_are_unescaped_and_indented():
    arguments = {"path": "café.py", "edits": [{"old": 'say("hi")\nend', "lines": [1, 2]}, "b"], "none": "", "all": {}}
    assert readable_arguments(json.dumps(arguments)).splitlines() == [
        "path: café.py",
        "edits:",
        "  - old:",
        '      say("hi")',
        "      end",
        "    lines: [1,2]",
        "  - b",
        'none: ""',
        "all: {}",
    ]
    for left_alone in ('{"city":"Oslo"}', '{"cut": "a\\n', "[" * 5000):
        assert readable_arguments(left_alone) == left_alone


@pytest.mark.parametrize("endpoint", ["/v1/messages", "/v1/responses"])
def test_what_a_dialect_drops_is_what_is_shown_apart(endpoint):
    tools = [{"type": "web_search", "name": "w"}]
    if endpoint == "/v1/messages":
        result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "hologram"}]}
        blocks = [{"type": "server_tool_use"}, {"type": "tool_use", "id": "a", "name": "f", "input": {}}]
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        sent = {"model": "m", "max_tokens": 5, "messages": turns, "tools": tools}
    else:
        asked = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, {"type": "hologram"}]}
        sent = {"model": "m", "input": [asked, {"type": "local_shell_call"}], "tools": tools}
    call = dialect_at(endpoint)("req_1").parse(sent, list)
    shown_apart = [other.role for other in untranslated(endpoint, sent, call.body["messages"])]
    assert sorted(shown_apart) == sorted(name.partition(".")[2] for name in call.dropped)
    assert len(shown_apart) == 3


@settings(derandomize=True, max_examples=100, deadline=None)
@given(ANY_JSON)
def test_both_renderers_show_every_part_of_any_message(stored):
    message = read_message(stored)
    in_terminal = "\n".join(paragraphs_of(message))
    for endpoint in ("/v1/messages", "/v1/responses"):
        assert all(other.name for other in untranslated(endpoint, stored, [stored]))
    for part, excerpt in zip(message.parts, shown(message).excerpts, strict=True):
        assert part.text in in_terminal and part.text in excerpt.text
