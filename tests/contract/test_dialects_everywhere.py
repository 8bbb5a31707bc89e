"""Each dialect on each type of upstream, and in the log. TGI and Replicate are simulated; the rest is real."""

import importlib.util
import json

import anthropic
import pytest

from testbed.harness import running_llama_server
from testbed.provision import small_model
from testbed.scripted import ANSWER, failure
from testbed.scripted import reply as replying
from testbed.simulators import common
from testbed.simulators.replicate import ReplicateSimulator
from testbed.simulators.tgi import TgiSimulator
from tests.support.dialect_checks import WEATHER, dropped_by, events_of, message_of, response_of

COUNT = [{"role": "user", "content": "Count from 1 to 9, with commas."}]
# The test model's own template has no tools. This one has, and refuses late system messages as some real ones do.
TOOL_TEMPLATE = """
{%- if tools %}<|im_start|>system
Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}
{%- if message.role == 'system' and not loop.first %}
{{- raise_exception('System message must be at the beginning.') }}
{%- endif -%}
<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


async def message(gateway, stream, **fields):
    sent = {"model": "chat", "max_tokens": 64, "messages": COUNT, "stream": stream} | fields
    reply = await gateway.post("/v1/messages", sent)
    assert reply.status == 200, reply.body
    return message_of(events_of(reply.body)) if stream else reply.json


async def response(gateway, stream, **fields):
    reply = await gateway.post("/v1/responses", {"model": "chat", "input": COUNT, "stream": stream} | fields)
    assert reply.status == 200, reply.body
    return response_of(events_of(reply.body)) if stream else reply.json


async def goinfer(gateway, stream, **fields):
    reply = await gateway.post("/goinfer/completion", {"prompt": "1, 2, 3,", "stream": stream} | fields)
    assert reply.status == 200, reply.body
    return reply.events[-1]["data"] if stream else reply.json


async def test_simulated_tgi_and_replicate(start_gateway, serve):
    tgi, replicate = TgiSimulator(), ReplicateSimulator()
    cloud = {"name": "cloud", "type": "replicate", "url": await serve(replicate.app()), "api_key": replicate.token}
    gateway = await start_gateway(
        {"name": "gpu", "type": "tgi", "url": await serve(tgi.app()), "models": {"tgi": "tgi"}},
        cloud | {"models": {"replicate": "meta/meta-llama-3-8b-instruct"}},
    )
    for stream in (False, True):
        for model in ("tgi", "replicate"):
            assert (await message(gateway, stream, model=model))["content"][0]["text"] == common.ANSWER
            first = await response(gateway, stream, model=model)
            second = await response(gateway, stream, model=model, previous_response_id=first["id"])
            assert [each["output"][0]["content"][0]["text"] for each in (first, second)] == [common.ANSWER] * 2
            assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
            assert (await goinfer(gateway, stream, model={"name": model}))["text"] == common.ANSWER
            stopped = await message(gateway, stream, model=model, stop_sequences=["Rome", " is"])
            assert stopped["content"][0]["text"] == "The capital of France"
            assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", " is")
        tools = [{"name": "weather", "input_schema": WEATHER}]
        (use,) = (await message(gateway, stream, model="tgi", tools=tools))["content"]
        assert (use["name"], use["input"]) == ("weather", {"city": "Paris"})


async def test_a_last_assistant_message_is_left_open_on_every_route(start_gateway, serve):
    tgi, replicate = TgiSimulator(), ReplicateSimulator()
    cloud = {"name": "cloud", "type": "replicate", "url": await serve(replicate.app()), "api_key": replicate.token}
    gateway = await start_gateway(
        {"name": "gpu", "type": "tgi", "url": await serve(tgi.app()), "models": {"tgi": {"template": "chatml"}}},
        cloud | {"models": {"llama": "meta/meta-llama-3-8b-instruct", "claude": "anthropic/claude-4-sonnet"}},
    )
    begun = [*COUNT, {"role": "assistant", "content": "1, 2"}]
    for model in ("tgi", "llama", "claude"):
        assert (await gateway.chat(model=model, messages=begun)).text == common.ANSWER
        await message(gateway, False, model=model, messages=begun)
        await response(gateway, False, model=model, input=begun)
    prompts = [seen.body["inputs"] for seen in tgi.requests if seen.path == "/generate"]
    prompts += [prediction.input["prompt"] for prediction in replicate.predictions]
    endings = ["<|im_start|>assistant\n1, 2"] * 3 + ["<|end_header_id|>\n\n1, 2"] * 3 + ["Assistant: 1, 2"] * 3
    assert all(prompt.endswith(ending) for prompt, ending in zip(prompts, endings, strict=True))


@pytest.mark.skipif(not importlib.util.find_spec("gpt4all"), reason="no gpt4all for this platform")
async def test_plain_turns_on_gpt4all(start_gateway):
    model = {"file": str(small_model("starcoder")), "context_size": 128, "threads": 1}
    gateway = await start_gateway({"name": "desk", "type": "gpt4all", "models": {"chat": model}})
    stopped = await message(gateway, True, stop_sequences=[","], temperature=0)
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", ",")
    begun = [*COUNT, {"role": "assistant", "content": "1, 2"}]
    assert (await gateway.chat(messages=begun, max_tokens=3, temperature=0)).text == ", 3"
    cut_short = await response(gateway, True, max_output_tokens=2, temperature=0)
    assert (cut_short["status"], cut_short["usage"]["output_tokens"]) == ("incomplete", 2)
    assert (await goinfer(gateway, True, n_predict=2, temperature=0))["text"] == " 4"


async def test_plain_turns_on_llama_server(start_gateway, llama_url):
    gateway = await start_gateway({"name": "cpu", "type": "llamacpp", "url": llama_url, "models": {"chat": "smollm"}})
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="unused") as client:
        options = {"max_tokens": 20, "stop_sequences": ["3"], "extra_body": {"temperature": 0}}
        async with client.messages.stream(model="chat", messages=COUNT, **options) as stream:
            counted = await stream.get_final_message()
    assert (counted.content[0].text, counted.stop_reason, counted.stop_sequence) == ("1, 2, ", "stop_sequence", "3")
    options = {"max_output_tokens": 20, "temperature": 0}
    async with gateway.openai().responses.stream(model="chat", input="Say hello.", **options) as stream:
        last = [event async for event in stream][-1].response
    assert last.output_text == (await gateway.row())["response_text"] != ""
    following = await response(gateway, False, previous_response_id=last.id, max_output_tokens=1)
    assert following["usage"]["input_tokens"] > last.usage.total_tokens

    again = await message(gateway, False, max_tokens=2, temperature=0)
    assert (again["stop_reason"], again["usage"]["output_tokens"]) == ("max_tokens", 2)
    assert again["usage"]["cache_read_input_tokens"] > 0
    blank = [*COUNT, {"role": "assistant", "content": ""}]
    assert (await gateway.chat(messages=blank, max_tokens=4, temperature=0)).text == "1, 2"
    begun = [*COUNT, {"role": "assistant", "content": "1, 2"}]
    for stream in (False, True):
        assert (await message(gateway, stream, messages=begun, max_tokens=3, temperature=0))["content"][0][
            "text"
        ] == ", 3"
        result = await goinfer(gateway, stream, n_predict=2, temperature=0)
        assert (result["text"], result["totalTokens"]) == (" 4", 2)
        assert result["thinkingTime"] > 0
    options = {"text": {"format": {"type": "json_object"}}, "max_output_tokens": 60, "temperature": 0}
    as_json = await response(gateway, False, input="Which city is the capital of France?", **options)
    assert type(json.loads(as_json["output"][0]["content"][0]["text"])) is dict
    pdf = {"role": "user", "content": [{"type": "input_file", "file_data": "data:application/pdf;base64,AA"}]}
    refusal = await gateway.post("/v1/responses", {"model": "chat", "input": [pdf]})
    assert (refusal.status, "files" in refusal.json["error"]["message"]) == (400, True)


@pytest.fixture
def llama_with_tools():
    with running_llama_server("-c", "1024", "-np", "1", "--chat-template", TOOL_TEMPLATE) as url:
        yield url


async def test_a_named_tool_and_a_late_system_message_on_llama_server(start_gateway, llama_with_tools):
    gateway = await start_gateway({"name": "cpu", "type": "llamacpp", "url": llama_with_tools})
    paris = WEATHER | {"properties": {"city": {"enum": ["Paris"]}}}
    tools = [{"name": name, "input_schema": paris} for name in ("weather", "zoo")]
    asked = [{"role": "user", "content": "Weather in Paris? Reply only with <tool_call>"}]
    choice = {"type": "tool", "name": "zoo", "disable_parallel_tool_use": True}
    used = await message(gateway, True, messages=asked, tools=tools, tool_choice=choice, temperature=0)
    use = used["content"][-1]
    assert (use["name"], use["input"]) == ("zoo", {"city": "Paris"})

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": "Rain"}]}
    history = [*asked, {"role": "assistant", "content": used["content"]}, result, {"role": "system", "content": "Go."}]
    reply = await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 1, "messages": history})
    assert (reply.status, dropped_by(reply)) == (200, {"messages.role"})


async def test_turns_are_rearranged_once_for_a_strict_template_but_not_for_chat_clients(start_gateway, scripted):
    upstream = await scripted(default=failure(400, "Conversation roles must alternate user/assistant"))
    gateway = await start_gateway(upstream.config())
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "user", "system")]
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    assert (await gateway.post("/v1/responses", {"model": "chat", "input": [*turns, image]})).status == 400
    assert (await gateway.chat(messages=turns)).status == 400
    first, second, of_chat = (seen.body["messages"] for seen in upstream.requests)
    assert first[:4] == of_chat == turns
    parts = [*({"type": "text", "text": text} for text in "uus"), {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert second == [turns[0], {"role": "user", "content": parts}]


async def test_the_log_reads_alike_and_stores_a_conversation_once(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    measure = "SELECT page_count * page_size AS bytes FROM pragma_page_count, pragma_page_size"
    (empty,) = gateway.sql(measure)
    system, turns, size = "s" * 20_000, [], 0
    for number in range(20):
        turns.append({"role": "user", "content": f"{number} {'u' * 20_000}"})
        size += len(turns[-1]["content"])
        await message(gateway, False, system=system, messages=turns)
        await response(gateway, False, instructions=system, input=turns)
        await gateway.chat(messages=[{"role": "system", "content": system}, *turns])
        turns.append({"role": "assistant", "content": ANSWER})
    await gateway.row()
    rows = gateway.sql("SELECT * FROM requests ORDER BY id DESC LIMIT 3")
    query = "SELECT position, role, text, json FROM messages WHERE request_id = ? ORDER BY position"
    of_chat, of_responses, of_messages = (gateway.sql(query, row["id"]) for row in rows)
    assert len(of_chat) == 40
    assert of_chat == of_responses == of_messages
    assert [row["response_text"] for row in rows] == [ANSWER] * 3
    assert json.loads(rows[1]["request_json"])["input"] == json.loads(rows[2]["request_json"])["messages"] == turns[:-1]
    (stored,) = gateway.sql(measure)
    assert stored["bytes"] - empty["bytes"] < 1.5 * size  # a plain log would hold over 30 times as much


async def test_turns_are_rearranged_for_tgis_strict_templates_too(start_gateway, scripted):
    refusal = {"error": "Template error: Conversation roles must alternate", "error_type": "template_error"}
    upstream = await scripted(replying(refusal, 422))
    gateway = await start_gateway(upstream.config(type="tgi"))
    turns = [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]
    answer = await gateway.post("/v1/responses", {"model": "chat", "input": turns})
    assert (answer.status, answer.headers.get("x-gateway-dropped-params")) == (200, "messages.role")
    assert upstream.requests[1].body["messages"] == [{"role": "user", "content": "a\n\nb"}]
