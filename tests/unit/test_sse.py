"""The stream pipeline, with its bytes cut at every place."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.choices import MESSAGE
from gateway.core.chunks import TextRun
from gateway.core.errors import UpstreamError
from gateway.core.sse import SseDecoder, SseEvent, parse_event
from gateway.core.stream import ChunkStream
from testbed.scripted import DONE, ENDING, ROLE, chunk, sse, text

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
STREAM = '\ufeff: hi\n\nevent: output\nid: 1\ndata:  blue\ndata: sky\n\n\ndata:{"a":"é\u2028😀"}\n\ndata\n\ndata: cut'
EVENTS = [
    SseEvent("output", b" blue\nsky", "1"),
    SseEvent("", '{"a":"é\u2028😀"}'.encode(), None),
    SseEvent("", b"", None),
]


def decode(pieces):
    decoder = SseDecoder(1000)
    events = [parse_event(block) for piece in pieces for block in decoder.feed(piece)]
    return [event for event in events if event], decoder.flush()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_two_cuts_give_the_same_events(newline):
    data = STREAM.replace("\n", newline).encode()
    for first in range(len(data) + 1):
        for second in range(first, len(data) + 1):
            assert decode([data[:first], data[first:second], data[second:]]) == (EVENTS, b"data: cut")
    assert decode([bytes([byte]) for byte in data]) == (EVENTS, b"data: cut")


def test_an_endless_event_is_refused():
    with pytest.raises(UpstreamError, match="larger than"):
        decode([b"data: " + b"x" * 100] * 10)


def relay(batches, model, use_shapes):
    """What the client is sent, the whole reply, and how many chunks went the quick way."""
    stream = ChunkStream(MESSAGE, {"id": "id", "object": "chat.completion.chunk", "created": 1, "model": model}, 2**20)
    for blocks in batches:
        position = 0
        while (position := position + stream.add_repeats(blocks, position)) < len(blocks):
            block, position = blocks[position], position + 1
            stream.add(json.loads(block[6:]), block[6:], block if use_shapes else None)
    sent = b"".join(each.encode() for each in stream.ready).split(b"\n\n")[:-1]
    quick = sum(len(each.texts) for each in stream.ready if isinstance(each, TextRun))
    return [json.loads(block[6:]) for block in sent], stream.accumulator.reply(), quick


texts = st.one_of(st.text(max_size=5), st.sampled_from(['"', "\\", "behind", "content", '"},"x":{"content":"']))
chunks = st.one_of(
    texts.map(text),
    texts.map(text),
    texts.map(lambda value: chunk({"reasoning_content": value})),
    texts.map(lambda value: chunk({"content": "a", "vendor": value})),
    texts.map(lambda value: {"echo": {"content": value}} | text(value)),
    texts.map(lambda value: chunk({"content": value}, usage=None)),
)


@seeded
@given(st.lists(chunks, max_size=12), st.sets(st.integers(0, 13)), st.booleans(), st.sampled_from(["behind", "alias"]))
def test_the_quick_way_gives_what_parsing_every_chunk_gives(given_chunks, cuts, is_ascii, model):
    blocks = [b"data: " + json.dumps(each, ensure_ascii=is_ascii).encode() for each in (ROLE, *given_chunks)]
    batches = [blocks[start:end] for start, end in pairwise(sorted({0, len(blocks), *cuts}))]
    assert relay(batches, model, use_shapes=True)[:2] == relay([blocks], model, use_shapes=False)[:2]


def compact(data):
    return b"data: " + json.dumps(data, separators=(",", ":")).encode()


paddings = st.sampled_from(["", "x", "Ab3", "Ab3", "a-b", '"}', None])
padded = st.builds(lambda data, padding: data | {"obfuscation": padding}, chunks, paddings)


@seeded
@given(st.lists(padded | padded | chunks, max_size=12), st.sampled_from(["behind", "alias"]))
def test_the_quick_way_keeps_each_chunks_padding(given_chunks, model):
    blocks = [compact(each) for each in (ROLE, *given_chunks)]
    assert relay([blocks], model, use_shapes=True)[:2] == relay([blocks], model, use_shapes=False)[:2]


def test_padded_chunks_go_the_quick_way():
    blocks = [compact(each | {"obfuscation": "x" * size}) for size, each in enumerate((ROLE, *map(text, "abcdef")))]
    sent, reply, quick = relay([blocks], "alias", use_shapes=True)
    assert (quick, reply["choices"][0]["message"]["content"]) == (5, "abcdef")
    assert [len(each["obfuscation"]) for each in sent] == list(range(7))


def test_repeated_chunks_go_the_quick_way():
    blocks = [b"data: " + json.dumps(each).encode() for each in (ROLE, *map(text, "abcdef"))]
    sent, reply, quick = relay([blocks], "alias", use_shapes=True)
    assert (quick, reply["choices"][0]["message"]["content"]) == (5, "abcdef")
    assert {each["model"] for each in sent} == {"alias"}


WORDS = ("ha", "ha", "ha", "!")


def in_one_read(*events):
    return sse(b"".join(each if each is DONE else b"data: %b\n\n" % json.dumps(each).encode() for each in events))


@pytest.mark.parametrize("delta_of", [lambda word: {"content": word}, lambda word: None], ids=["same-text", "null"])
async def test_a_completion_whose_chunks_also_have_a_delta(start_gateway, scripted, delta_of):
    events = [chunk(choices=[{"text": word, "delta": delta_of(word)}]) for word in WORDS]
    upstream = await scripted(default=in_one_read(*events, chunk(choices=[{"finish_reason": "stop"}]), DONE))
    gateway = await start_gateway(upstream.config())

    streamed = await gateway.post("/v1/completions", {"model": "chat", "prompt": "Laugh", "stream": True})
    assert "".join(choice["text"] for choice in streamed.choices) == "hahaha!"
    assert (await gateway.row(streamed.id))["response_text"] == "hahaha!"
    streamed = await gateway.post("/goinfer/completion", {"model": {"name": "chat"}, "prompt": "Laugh", "stream": True})
    assert streamed.events[-1]["data"]["text"] == "hahaha!"


async def test_a_chat_whose_chunks_also_have_a_text(start_gateway, scripted):
    beside = [chunk(choices=[{"text": word, "delta": {"content": word}}]) for word in WORDS]
    within = [chunk({"text": word}) for word in WORDS]
    upstream = await scripted(in_one_read(ROLE, *beside, *ENDING), in_one_read(ROLE, *within, *ENDING))
    gateway = await start_gateway(upstream.config())

    [choice] = (await gateway.chat()).json["choices"]
    assert choice["text"] == choice["message"]["content"] == "hahaha!"
    assert (await gateway.chat()).json["choices"][0]["message"]["text"] == "hahaha!"


@pytest.mark.parametrize(
    ("pieces", "whole"),
    [
        (["analysis"] * 3, "analysis"),
        (["analysis", "analysis", "", "final"], "final"),
        (["Let", " me", " think", " think"], "Let me think think"),
    ],
)
def test_an_unknown_field_is_joined_unless_it_is_a_repeated_label(pieces, whole):
    chunks = [chunk({"content": "ha", "channel": piece}) for piece in pieces]
    _, reply, _ = relay([[b"data: " + json.dumps(each).encode() for each in (ROLE, *chunks)]], "alias", True)
    message = reply["choices"][0]["message"]
    assert (message["channel"], message["content"]) == (whole, "ha" * len(pieces))


@pytest.mark.parametrize("use_shapes", [True, False])
def test_a_flood_of_tiny_chunks_reaches_the_limit(use_shapes):
    blocks = [b"data: " + json.dumps(each).encode() for each in (ROLE, *[text("ab")] * 25_000)]
    with pytest.raises(UpstreamError, match="larger than"):
        relay([blocks], "alias", use_shapes)


@pytest.mark.parametrize(
    "bulky",
    [
        lambda name, bulk: chunk(**{name: bulk}),
        lambda name, bulk: chunk(choices=[], **{name: bulk}),
        lambda name, bulk: chunk({name + bulk: 1}),
        lambda name, bulk: chunk({name: {"name": bulk}}),
    ],
    ids=["envelope", "without-choices", "names", "whole-strings"],
)
def test_new_fields_reach_the_limit_and_repeated_ones_do_not(bulky):
    def stream_of(names):
        return [[b"data: " + json.dumps(bulky(name, "x" * 100_000)).encode() for name in names]]

    relay(stream_of("a" * 20), "alias", use_shapes=True)
    with pytest.raises(UpstreamError, match="larger than"):
        relay(stream_of("abcdefghijklmnopqrst"), "alias", use_shapes=True)


def test_finishes_of_invented_choices_reach_the_limit():
    stream = ChunkStream(MESSAGE, {"id": "id", "object": "chat.completion.chunk", "created": 1, "model": "a"}, 2**20)
    stream.expected_choices = 2
    with pytest.raises(UpstreamError, match="larger than"):
        for index in range(20):
            finish = {"index": index, "delta": {}, "finish_reason": "stop", "vendor": "x" * 100_000}
            stream.add(chunk(choices=[finish]), None, None)
