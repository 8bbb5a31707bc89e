"""Reading conversations back, from both stores."""

import pytest

from gateway.audit.reading import conversations
from gateway.audit.reading.conversations import conversation_page, conversation_turns, turn_number
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import recent_users, request_page
from gateway.audit.record import AttemptRecord, Finding, Record
from gateway.transcripts.conversation import read_turns
from tests.support.audit_log import record

SYSTEM = {"role": "system", "content": "Be brief."}


def turn(words, reply="A9", name="work", system=SYSTEM, **fields):
    """A word that starts with A is an assistant's message."""
    messages = [{"role": "assistant" if word[0] == "A" else "user", "content": word} for word in words.split()]
    return record(system, *messages, reply=reply, conversation_name=name, **fields)


def texts(placed):
    return " ".join(part.text for _, message in placed for part in message.parts)


async def read(log, first=1, limit=100):
    return read_turns(await log.read(conversation_turns, "work", first, limit))


async def test_conversations_are_listed_by_their_latest_request_that_passes_the_filters(log):
    unnamed = record("Opening")
    unnamed.body.earlier_turns = []
    await log.write(turn("Q1", cost=1.0, end_user="ann"), unnamed, turn("Other", name="play", end_user="bob"))
    await log.write(turn("Q1 A1 Q2", outcome="failed", end_user="ann", model="big"), Record("/v1/embeddings"))
    await log.write(turn("Other A1 More", name="play", end_user="bob"), turn("Q3", cost=0.5, end_user="ann"))

    async def listed(**filters):
        ids, cursor = [], None
        while True:
            (row,), cursor = await log.read(conversation_page, Filters(**filters), 1, cursor)
            ids.append(row["id"])
            if cursor is None:
                return ids

    assert await listed() == ["work", "play", unnamed.id]
    assert await listed(outcome="error") == await listed(user="ann") == ["work"]
    assert await listed(text="Other") == ["play"]
    (work,), _ = await log.read(conversation_page, Filters(model="big"), 5)
    wanted = {"requests": 3, "failed": 1, "cost": 1.5, "preview": "Q1", "end_user": "ann", "model": "chat"}
    assert {name: work[name] for name in wanted} == wanted and work["started_at"] < work["last_at"]
    assert await log.read(recent_users, 5) == ["ann", "bob"]
    assert [turn.kind for turn in read_turns(await log.read(conversation_turns, unnamed.id, 1, 5))] == ["opening"]
    assert await log.read(conversation_turns, "nothing\0", 1, 5) is None


async def test_each_turn_tells_only_what_changed(log):
    failed = AttemptRecord("cloud", "big", False, outcome="failed", error="Down")
    attempts = [failed, AttemptRecord("gpu", "llama", True, outcome="ok")]
    sent = [
        turn("Q1", "A1", attempts=attempts, findings=(Finding("secrets", "email", "record", 1),)),
        turn("Title?", "A0", system={"role": "system", "content": "Name it."}),
        turn("Q1 A1 Q2", "A", outcome="failed"),
        turn("Q1 A1 Q2", "A2"),
        turn("Q1 A1 Q2", "A2b"),
        turn("Q1 A1 Q2 A2b Q3", "A3"),
        turn("Subtask", "A7"),
        Record("/v1/chat/completions", key_name="app", conversation_name="work", outcome="rejected"),
        turn("Q1 A1 Q2 A2b Q3 A3 Q4", "A4"),
        turn("Q1 A1 Q2 A2b Q3 A3 Q4b", "A4b"),
        turn("Q1 A1 [cleared] A2b Q3 A3 Q4b A4b Q5", "A5"),
        turn("Summary Q5 A5 Q1", "A6"),
        turn("Summary Q5 A5 Q1 A6 Summarise", "A7b"),
        turn("So-far:A7b", "A8"),
    ]
    await log.write(*sent)
    turns = await read(log)
    assert [(each.kind, each.base, texts(each.messages)) for each in turns] == [
        ("opening", None, "Be brief. Q1"),
        ("separate", None, "Name it. Title?"),
        ("continued", 1, "Q2"),
        ("retried", 3, ""),
        ("regenerated", 4, ""),
        ("continued", 5, "Q3"),
        ("separate", None, "Be brief. Subtask"),
        ("missing", None, ""),
        ("continued", 6, "Q4"),
        ("edited", 9, "Q4b"),
        ("edited", 10, "Q5"),
        ("compacted", 11, "Q1"),
        ("continued", 12, "Summarise"),
        ("compacted", 13, "So-far:A7b"),
    ]
    assert [(edit.kept, texts(edit.removed), texts(edit.inserted)) for edit in (each.edit for each in turns[9:12])] == [
        (7, "Q4 A4", ""),
        (8, "Q2", "[cleared]"),
        (3, "Q1 A1 [cleared] A2b Q3 A3 Q4b A4b", "Summary"),
    ]
    assert turns[10].note == "The history of turn 10 was edited: 8 kept, 1 removed, 1 put in."
    assert [attempt["upstream"] for attempt in turns[0].failed_attempts] == ["cloud"]
    assert turns[0].findings[0]["guard"] == "secrets" and turns[0].reply[0].parts[0].text == "A1"
    assert await read(log, 9, 3) == turns[8:11] and await read(log, 99) == []
    assert await log.read(turn_number, sent[8].id) == 9


@pytest.mark.parametrize(
    "words, system, kind",
    [
        ("Subtask", SYSTEM, "separate"),  # or a new first message: nothing tells them apart
        ("Give-a-title-to:Summarise-it/A4", SYSTEM, "separate"),
        ("Q3 A3 Summarise-it A4 Q5", SYSTEM, "edited"),  # a window that slides
        ("Q1 A1 Q2b", {"role": "system", "content": "It is noon."}, "edited"),
        ("Q1+files A1 Q2b", SYSTEM, "edited"),
        ("Q1 So-far:A4", SYSTEM, "compacted"),  # as Codex does it
        ("So-far A3 Summarise-it A4 Q5", SYSTEM, "compacted"),
    ],
)
async def test_a_turn_is_compacted_only_where_something_stands_in_for_what_went(log, words, system, kind):
    await log.write(turn("Q1 A1 Q2 A2 Q3 A3 Summarise-it", "A4"), turn(words, system=system))
    last = (await read(log))[-1]
    assert last.kind == kind and "fresh start" not in last.note


async def test_a_turn_with_nothing_to_compare_it_with_has_no_note(log):
    pruned = Record("/v1/chat/completions", key_name="app", conversation_name="work", outcome="ok")
    await log.write(turn("Q1", "A1"), pruned, turn("Q2 A2 Q3"))
    assert [each.note for each in await read(log)] == [None, None, None]


async def test_paging_skips_no_conversation_that_goes_on_meanwhile(log):
    await log.write(*(turn("Q1", name=name) for name in "abcd"))
    listed, cursor = [], None
    for _ in "abcd":
        (row,), cursor = await log.read(conversation_page, Filters(), 1, cursor)
        listed.append(row["id"])
        await log.write(turn("Q1 A9 Q2", name="a"), turn("Q1 A9 Q2", name="b"))
    assert listed == list("dcba") and cursor is None


async def test_a_message_that_is_respelt_is_the_same_and_another_image_is_not(log):
    def call(arguments, **more):
        calls = [{"id": "c1", "type": "function", "function": {"name": "look", "arguments": arguments}}]
        return {"role": "assistant", "tool_calls": calls, **more}

    def picture(data, **more):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:,{data}"}, **more}]}

    result = {"role": "tool", "tool_call_id": "c1", "content": "Seen"}
    named = {"conversation_name": "work"}
    await log.add(picture("aa", cache_control={}), reply=call('{"a": 1}', reasoning_content="Hm"), **named)
    await log.add(picture("aa"), call('{"a":1}', content=""), result, **named)
    await log.add(picture("bb"), call('{"a":1}'), result, {"role": "assistant", "content": "Fine."}, "Again", **named)
    assert [(each.kind, texts(each.messages)) for each in (await read(log))[1:]] == [
        ("continued", "Seen"),
        ("edited", "Again"),
    ]


async def test_a_long_history_is_loaded_once(log):
    words = [f"{role}{number}" for number in range(120) for role in "QA"]
    await log.write(*(turn(" ".join(words[:end]), words[end]) for end in range(1, len(words), 2)))
    stored = await log.read(conversation_turns, "work", 101, 50)
    assert len(stored.messages) == len(words) and stored.conversation["requests"] == 120
    assert [texts(each.messages) for each in read_turns(stored)] == words[200::2]


async def test_the_commands_take_a_conversation(log):
    failed = AttemptRecord("cloud", "big", False, outcome="failed", error="Down\x1b[2J")
    first = turn("Q1", "A1", cost=0.25, attempts=[failed, AttemptRecord("gpu", "llama", True, outcome="ok")])
    await log.write(first, turn("Q1 A1 Q2", "A2", cost=0.5), turn("Q1 A1 Q2b"), turn("Elsewhere", name="play"))
    page = (await log.run("show", "--conversation", "work")).stdout
    said = [line[2:] for line in page.splitlines() if line.startswith("│")]
    assert said == ["Be brief.", "Q1", "A1", "Q2", "A2", "Q2b", "A9"]
    for words in ("3 turns", "cost 0.750000", first.id, r"at cloud failed: Down\x1b[2J", "removed user: Q2"):
        assert words in page
    *_, last = await log.rows("show", "--conversation", "work")
    assert (last["turn"], last["kind"], last["edit"]["kept"]) == (3, "edited", 3)
    assert last["messages"] == [{"position": 3, "role": "user", "text": "Q2b"}]
    assert len(await log.rows("logs", "--conversation", "work")) == 3
    assert "no conversation idle" in (await log.run("show", "--conversation", "idle", succeeds=False)).stderr


async def test_the_largest_messages_are_left_out_where_there_is_too_much(log, monkeypatch):
    monkeypatch.setattr(conversations, "_MESSAGE_BYTES", 1000)
    large = "x" * 1000
    await log.write(turn(large, "A1"), turn(f"{large} A1 Q2", "A2"), turn(f"{large}y A1 Q2 A2 Q3"))
    turns = await read(log)
    assert [(each.kind, [message.role for _, message in each.messages]) for each in turns] == [
        ("opening", ["system", "left out"]),
        ("continued", ["user"]),
        ("edited", ["user"]),
    ]


async def test_the_preview_is_what_was_typed_and_not_an_agents_notes(log):
    typed = {"role": "user", "content": '<system-reminder>"a"\\</system-reminder>' * 2 + "Read note.txt"}
    await log.write(record(SYSTEM, typed, SYSTEM), record(SYSTEM, "Earlier", typed), record(SYSTEM))
    rows, _ = await log.read(request_page, Filters(), 5)
    assert [row["preview"] for row in rows] == ["Be brief.", "Read note.txt", "Read note.txt"]


async def test_a_request_for_a_title_does_not_name_the_conversation(log):
    await log.write(turn("Title"), turn("Q1", stream=True), turn("Q1 A1 Q2", stream=True))
    with_tools = {"name": "agent", "stream": True, "extra": {"tools": [{"type": "function"}]}}
    await log.write(turn("Title", name="agent", stream=True), turn("Task", **with_tools), turn("Later", **with_tools))
    rows, _ = await log.read(conversation_page, Filters(), 5)
    assert [row["preview"] for row in rows] == ["Task", "Q1"]
