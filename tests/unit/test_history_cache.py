"""Remembering a history never changes what is stored or sent."""

import copy
import random
from hashlib import sha256

from gateway.audit import history_cache
from gateway.audit.history_cache import HistoryCache
from gateway.core.encoded_messages import EncodedMessages
from gateway.core.jsonio import dumps

OPENING = [{"role": "user", "content": f"Opening {number}"} for number in range(4)]
TURNS = [
    *({"role": "user", "content": value} for value in ("a", "b", None, 1, 1.0, True, [{"text": "a"}], [{"text": "b"}])),
    {"role": "assistant", "content": "a"},
    {"content": "a", "role": "assistant"},
    {"role": "user", "content": "a", "name": "ann"},
    None,
    "a",
]


def test_each_message_gets_its_own_encoding_and_digest():
    chance, histories = random.Random(1), HistoryCache()
    for _ in range(2000):
        messages = copy.deepcopy(OPENING + chance.choices(TURNS, k=chance.randrange(4)))
        encoded = histories.encode(messages)
        assert encoded.encodings == list(map(dumps, messages))
        assert encoded.digests == [sha256(each).digest() for each in encoded.encodings]
        if type(edited := chance.choice(messages)) is dict:
            edited["content"] = "b"
        if type(reordered := chance.choice(messages)) is dict:
            reordered["role"] = reordered.pop("role")
        sent = EncodedMessages(encoded.snapshots, encoded.encodings).reuse_in(messages)
        assert dumps(sent) == dumps(messages)


def test_only_what_is_new_is_encoded_and_the_oldest_histories_are_forgotten(monkeypatch):
    monkeypatch.setattr(history_cache, "_MAX_BYTES", 10_000)
    histories = HistoryCache()
    once, first = (histories.encode(copy.deepcopy(OPENING)) for _ in range(2))
    assert first.encodings[3] is not once.encodings[3]
    assert histories.encode(copy.deepcopy(OPENING + TURNS[:1])).encodings[3] is first.encodings[3]
    for number in [*range(10)] * 2:
        histories.encode([{"role": "user", "content": str(number)}] * 4)
    assert histories.encode(copy.deepcopy(OPENING)).encodings[3] is not first.encodings[3]
