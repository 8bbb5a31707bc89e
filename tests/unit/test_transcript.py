"""The one reading of a stored message that `gateway show` and the dashboard share."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.audit.transcript import Message, Part, read_choices, read_message
from gateway.cli.transcript import _paragraphs
from gateway.dashboard.conversation import shown

FIELDS = ["role", "content", "text", "type", "url", "image_url", "refusal", "tool_calls", "function", "function_call"]
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "hi", "image_url", "data:,A"]),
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


@settings(derandomize=True, max_examples=100, deadline=None)
@given(ANY_JSON)
def test_both_renderers_show_every_part_of_any_message(stored):
    message = read_message(stored)
    in_terminal = "\n".join(_paragraphs(message))
    for part, excerpt in zip(message.parts, shown(message).excerpts, strict=True):
        assert part.text in in_terminal and part.text in excerpt.text
