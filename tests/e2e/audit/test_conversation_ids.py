"""Which requests share a conversation, in both stores."""

import pytest

from testbed.scripted import completion, reply
from tests.support.stores import AnyLog

KEYS = [{"name": name, "key": f"sk-{name}"} for name in ("ann", "bob")]


@pytest.fixture(params=["sqlite", "postgres"])
async def talk(request, scripted, start_gateway):
    """`await talk("Hi", "Hello", "More")` sends a history, and gives the request's conversation."""
    database = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    upstream = await scripted()
    gateway = await start_gateway(
        {"name": "box", "type": "openai", "url": upstream.url}, keys=KEYS, audit={"database": database or "gateway.db"}
    )
    log = AnyLog(database or gateway.database)

    async def talk(*texts, says="Hello", key="sk-ann", system="Be brief.", headers=None, **fields):
        upstream.default = reply(completion({"role": "assistant", "content": says}))
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        sent = await gateway.chat(key, headers, messages=[{"role": "system", "content": system}, *turns], **fields)
        assert sent.status == 200
        return log.query(f"SELECT conversation_id FROM requests WHERE id = '{sent.id}'")[0][0]

    talk.gateway, talk.log = gateway, log
    return talk


async def test_a_history_joins_the_request_that_it_continues(talk):
    first, second = await talk("Hi", says='One "a"\n'), await talk("Hi", says="Two")
    assert first != second
    assert await talk("Hi", 'One "a"', "More", says="Three") == first
    assert await talk("Hi", "Two", "More", says="Four") == second
    await talk.gateway.stop()
    await talk.gateway.start()
    assert await talk("Hi", "Two", "More, put differently") == second
    assert await talk("More", "Three", "The history was trimmed", system="It is noon.") == first
    assert await talk("Hi", 'One "a"', "[cleared]", "x", "[cleared]", "y", "Go on") == first
    assert await talk("Never sent", "Hello", "More") not in (first, second)
    assert talk.log.query(f"SELECT key_name, requests FROM conversations WHERE id = '{first}'") == [("ann", 4)]


async def test_people_who_open_with_the_same_words_are_kept_apart(talk):
    greeting = "Hello! How can I help?"
    anns, bobs = await talk("Hi", says=greeting), await talk("Hi", says=greeting)
    tax = await talk("Hi", greeting, "About tax", says="Ask away.")
    rash = await talk("Hi", greeting, "About a rash", says="Ask away.")
    assert len({anns, bobs, tax, rash}) == 4  # nothing tells who was greeted when
    assert await talk("Hi", greeting, "About tax", "Ask away.", "Thanks", says="Welcome!") == tax
    assert await talk("Hi", greeting, "About a rash", "Ask away.", "Thanks", says="Welcome!") == rash
    assert await talk("About tax", "Ask away.", "Thanks", "Welcome!", "Trimmed") == tax


async def test_an_answer_that_was_never_given_joins_nothing(talk):
    asked = await talk("Is it spam?", says="No, it is not.")
    assert await talk("Is it spam?", "Yes", "And this?") != asked
    assert await talk("Is it spam?", "No", "And that?") != asked
    second = await talk("Is it spam?", "No, it is not.", "Why?", says="It is signed.")
    assert second == asked == await talk("Is it spam?", "No, it is not.", "Why?", "Reworded by hand", "I see")


async def test_a_client_that_rewrites_every_answer_is_followed_from_its_second_turn(talk):
    await talk("Hi", says="One")
    second = await talk("Hi", "Bot: One", "More", says="Two")
    assert await talk("Hi", "Bot: One", "More", "Bot: Two", "Go on") == second


async def test_a_cache_mark_may_move_to_each_new_message(talk):
    def marked(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    first = await talk(marked("Hi"), says="One")
    assert await talk("Hi", "One", marked("More"), says="Two") == first
    assert await talk([{"type": "text", "text": "More"}], "Two", marked("Trimmed"), says="Three") == first
    assert await talk(marked("Trimmed"), "Three", marked("Two marks")) == first
    assert await talk("Hi", "Never said", marked("More")) != first


async def test_a_conversation_never_spans_keys_or_users(talk):
    own = await talk("Hi")
    assert await talk("Hi", "Hello", "More", key="sk-bob") != own
    assert await talk("Hi", "Hello", "More", user="carol") != own
    assert await talk("Hi", key="sk-bob", headers={"x-conversation-id": own}) != own
    named = {"X-Claude-Code-Session-Id": "work"}
    assert [await talk("One", headers=named), await talk("Compacted", headers=named)] == ["work", "work"]
    bobs = await talk("One", key="sk-bob", headers=named)
    assert bobs.startswith("work~") and await talk("Two", key="sk-bob", headers=named) == bobs
    assert await talk("One", user="carol", headers=named) not in ("work", bobs)
    assert await talk("One", headers={"session_id": bobs}) != bobs
    assert talk.log.query("SELECT id FROM conversations GROUP BY id HAVING count(*) > 1") == []


async def test_erasure_takes_a_request_out_of_its_conversation(talk):
    await talk("Hi", user="carol", headers={"x-conversation-id": "carols-diary"})
    await talk.log.run("erase", "--user", "carol", "--yes")
    assert talk.log.query("SELECT conversation_id, content_missing FROM requests") == [(None, "erased")]


async def test_erasing_one_user_does_not_rename_anothers_conversation(talk):
    named = {"x-conversation-id": "work"}
    await talk("Hi", user="carol", headers=named)
    daves = await talk("Hi", user="dave", headers=named)
    await talk.log.run("erase", "--user", "carol", "--yes")
    assert await talk("More", user="dave", headers=named) == daves
    assert await talk("Hi", user="erin", headers=named) == "work"
    assert await talk("And more", user="dave", headers=named) == daves
