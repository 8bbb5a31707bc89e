"""One suite for every type of upstream, driven by the official client: real servers, and the simulators."""

import json
from itertools import product

import openai
import pytest
import pytest_asyncio

from testbed.simulators.anthropic import KEY, OLD, AnthropicSimulator
from testbed.simulators.replicate import ReplicateSimulator
from testbed.simulators.responses import PLAIN, ResponsesSimulator
from testbed.simulators.tgi import TgiSimulator
from tests.support.schemas import validate
from tests.support.simulated import Rig

# The client warns that /v1/completions is deprecated.
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.filterwarnings("ignore:deprecated")]

REAL = ["llamacpp", "openai"]
COMPLETING = [*REAL, "ollama", "replicate", "tgi", "tgi-template"]
RESPONDING = ["responses", "responses-llamacpp", "responses-ollama"]
CHATTING = [*COMPLETING, "anthropic", *RESPONDING]
every_type = pytest.mark.parametrize("model", CHATTING)
every_type_and_kind = pytest.mark.parametrize(
    ("model", "kind"), [*product(CHATTING, ["chat"]), *product(COMPLETING, ["completion"])]
)
real_server = pytest.mark.parametrize("model", REAL)
real_model = pytest.mark.parametrize("model", [*REAL, "ollama"])
either_way = pytest.mark.parametrize("stream", [False, True])
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LONG_ANSWER = (
    "The capital of France is Paris. It lies on the Seine, in the north of the country, and is its largest city."
)
PROMPT = "Question: What is the capital of France?\nAnswer: The capital of France is"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(tmp_path_factory, llama_url, ollama_url):
    async with Rig() as rig:
        cloud, account = ReplicateSimulator(), ResponsesSimulator(text=LONG_ANSWER)
        upstreams = [
            {"type": "llamacpp", "url": llama_url, "models": {"llamacpp": "smollm"}},
            {"type": "openai", "url": f"{llama_url}/v1", "models": {"openai": "smollm"}},
            {"type": "ollama", "url": ollama_url, "models": {"ollama": "smollm"}},
            {
                "type": "replicate",
                "url": await rig.serve(cloud.app()),
                "api_key": cloud.token,
                "models": {"replicate": "meta/meta-llama-3-8b-instruct"},
            },
            {
                "type": "tgi",
                "url": await rig.serve(TgiSimulator().app()),
                "models": {"tgi": "acme/simulated", "tgi-template": {"template": "chatml"}},
            },
            {
                "type": "anthropic",
                "url": await rig.serve(AnthropicSimulator().app()),
                "api_key": KEY,
                "models": {"anthropic": OLD},
            },
        ]
        named = [upstream | {"name": upstream["type"]} for upstream in upstreams]
        named += [
            {"name": name, "type": "openai", "api": "responses", "url": f"{url}/v1", "api_key": account.key}
            | {"models": {name: model}}
            for name, url, model in zip(
                RESPONDING,
                (await rig.serve(account.app()), llama_url, ollama_url),
                (PLAIN, "smollm", "smollm"),
                strict=True,
            )
        ]
        yield await rig.gateway(tmp_path_factory.mktemp("scenarios"), named)


@pytest.fixture(scope="module")
def client(gateway):
    return gateway.openai()


class Answer:
    """A reply as the client parsed it: one whole reply, or the chunks of a stream."""

    def __init__(self, kind, headers, parts):
        self.headers = headers
        self.parts = [part.to_dict() for part in parts]
        self.choices = [choice for part in self.parts for choice in part["choices"]]
        self.finish_reasons = [choice["finish_reason"] for choice in self.choices if choice["finish_reason"]]
        self.usages = [part["usage"] for part in self.parts if part.get("usage")]
        if kind == "chat":
            messages = (choice.get("message") or choice["delta"] for choice in self.choices)
            self.text = "".join(message.get("content") or "" for message in messages)
        else:
            self.text = "".join(choice["text"] for choice in self.choices)


@pytest.fixture
def kind():
    return "chat"


@pytest.fixture
def stream():
    return False


@pytest.fixture
def ask(client, model, kind, stream):
    async def ask(**fields):
        route, given = (
            (client.chat.completions, {"messages": QUESTION})
            if kind == "chat"
            else (client.completions, {"prompt": PROMPT})
        )
        asked = {"model": model, "stream": stream, "temperature": 0, "max_tokens": 16} | given | fields
        raw = await route.with_raw_response.create(**asked)
        return Answer(kind, raw.headers, [chunk async for chunk in raw.parse()] if stream else [raw.parse()])

    return ask


def validate_parts(answer, kind, stream):
    if kind == "chat":
        for part in answer.parts:
            validate("CreateChatCompletionStreamResponse" if stream else "CreateChatCompletionResponse", part)
    elif not stream:  # OpenAI's schema does not describe a streamed completion
        validate("CreateCompletionResponse", answer.parts[0])


@every_type_and_kind
@either_way
async def test_an_answer_is_well_formed_and_recorded(gateway, ask, model, kind, stream):
    answer = await ask(**({"stream_options": {"include_usage": True}} if stream else {}))
    assert "Paris" in answer.text
    assert len({part["id"] for part in answer.parts}) == 1 and {part["model"] for part in answer.parts} == {model}
    assert {choice["index"] for choice in answer.choices} == {0}
    assert answer.finish_reasons == [answer.choices[-1]["finish_reason"]]
    (usage,) = answer.usages
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    if stream:
        assert answer.parts[-1]["choices"] == []
    if stream and kind == "chat":
        assert [choice["delta"].get("role") for choice in answer.choices[:2]] == ["assistant", None]
    assert "x-gateway-dropped-params" not in answer.headers
    row = await gateway.row(answer.headers["x-request-id"])
    assert (row["outcome"], row["response_text"], row["usage_estimated"]) == ("ok", answer.text, 0)
    assert (row["prompt_tokens"], row["completion_tokens"]) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert row["upstream"] == answer.headers["x-gateway-upstream"] == model.removesuffix("-template")
    validate_parts(answer, kind, stream)


@every_type_and_kind
@either_way
async def test_the_length_limit(gateway, ask, model, kind, stream):
    if model in ("responses", "responses-llamacpp"):  # the API's lowest limit is 16
        limit, answer = 16, await ask(max_tokens=2, messages=[{"role": "user", "content": "Tell a long story."}])
    else:
        limit, answer = 2, await ask(max_tokens=2)
    assert answer.finish_reasons == ["length"] and len(answer.usages) == (0 if stream else 1)
    assert (await gateway.row(answer.headers["x-request-id"]))["completion_tokens"] == limit
    validate_parts(answer, kind, stream)


@every_type_and_kind
@either_way
async def test_a_stop_sequence_inside_a_token(ask, kind, stream):
    answer = await ask(stop=["never", "ris"])
    assert answer.text.endswith(" Pa") and answer.finish_reasons == ["stop"]
    validate_parts(answer, kind, stream)


@every_type
async def test_the_clients_stream_helper_follows_a_conversation(client, model):
    messages = [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Hello!"},
        *QUESTION,
    ]
    asked = {"model": model, "messages": messages, "temperature": 0, "max_completion_tokens": 30, "stop": "."}
    async with client.chat.completions.stream(**asked) as events:
        message = (await events.get_final_completion()).choices[0].message
    assert message.role == "assistant" and "Paris" in message.content


@every_type
@either_way
async def test_context_overflow(ask):
    with pytest.raises(openai.BadRequestError) as caught:
        await ask(messages=[{"role": "user", "content": "word " * 5000}])
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("model", RESPONDING)
@either_way
async def test_a_responses_client_passes_through(client, model, stream):
    async def create(**fields):
        asked = {"model": model, "temperature": 0, "max_output_tokens": 200} | fields
        if not stream:
            return await client.responses.create(**asked)
        async with client.responses.stream(**asked) as events:
            return await events.get_final_response()

    first = await create(input=QUESTION)
    assert "Paris" in (await create(input=QUESTION, previous_response_id=first.id)).output_text


async def test_an_item_that_a_server_does_not_know_is_translated(gateway):
    message = {
        "type": "agent_message",
        "author": "a",
        "recipient": "b",
        "content": [{"type": "input_text", "text": "Hi"}],
    }
    for model, errors in {"responses-llamacpp": ["unsupported", None], "responses-ollama": [None]}.items():
        reply = await gateway.post("/v1/responses", {"model": model, "input": [message], "max_output_tokens": 16})
        assert [attempt["error_code"] for attempt in await gateway.attempts(reply.id)] == errors


@pytest.mark.parametrize("model", [*REAL, "ollama", "responses-llamacpp", "responses-ollama"])
@either_way
async def test_response_format(ask):
    schema = {"type": "object", "properties": {"city": {"enum": ["Lyon"]}}, "required": ["city"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    assert json.loads((await ask(response_format=response_format, max_tokens=40)).text) == {"city": "Lyon"}


@real_model
@either_way
async def test_logprobs(ask, stream):
    answer = await ask(logprobs=True, top_logprobs=2, max_tokens=3)
    tokens = [token for choice in answer.choices if choice.get("logprobs") for token in choice["logprobs"]["content"]]
    assert "".join(token["token"] for token in tokens) == answer.text
    assert [len(token["top_logprobs"]) for token in tokens] == [2, 2, 2]
    validate_parts(answer, "chat", stream)


@real_server
@either_way
async def test_several_choices(ask, stream):
    answer = await ask(n=2, max_tokens=3)
    assert sorted(choice["index"] for choice in answer.choices if choice["finish_reason"]) == [0, 1]
    validate_parts(answer, "chat", stream)


@real_server
async def test_seed_0_and_temperature_0_reach_the_model(ask):
    async def text(**fields):
        story = [{"role": "user", "content": "Name some things."}]
        return (await ask(messages=story, max_tokens=8, extra_body={"cache_prompt": False, "min_p": 0}, **fields)).text

    assert await text(temperature=5, seed=0) == await text(temperature=5, seed=0) != await text(temperature=5, seed=1)
    assert await text(temperature=0, seed=1) == await text(temperature=0, seed=2)


@real_server
@either_way
async def test_unknown_fields_pass_in_both_directions(ask):
    answer = await ask(extra_body={"grammar": 'root ::= "Lyon"'})
    assert answer.text == "Lyon" and any("timings" in part for part in answer.parts)
