"""A request that passes through reaches only its key's own state and models in the provider's account."""

import asyncio

import pytest
import pytest_asyncio

from testbed.harness import HELLO, until
from testbed.scripted import ScriptedUpstream, reply, sse
from testbed.simulators import anthropic
from testbed.simulators.responses import REASONER, ResponsesSimulator
from tests.support.faults import keys, secret
from tests.support.simulated import Rig, dropped, reset
from tests.support.stores import AnyLog

pytestmark = pytest.mark.asyncio(loop_scope="module")

WRITTEN = {
    "type": "bash_code_execution_result",
    "content": [{"type": "bash_code_execution_output", "file_id": "file_w"}],
}
MESSAGE = {
    "id": "msg_given",
    "type": "message",
    "role": "assistant",
    "model": "claude-small",
    "container": {"id": "container_given"},
    "content": [
        {"type": "bash_code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": WRITTEN},
        {"type": "tool_use", "id": "toolu_1", "name": "echo", "input": {"file_id": "file_echoed"}},
    ],
    "stop_reason": "tool_use",
    "stop_sequence": None,
    "usage": {"input_tokens": 5, "output_tokens": 5},
}
ADVISOR = {"type": "advisor_20260301", "name": "advisor"}


def document(file_id):
    return [{"role": "user", "content": [{"type": "document", "source": {"type": "file", "file_id": file_id}}]}]


async def claude_answers(request, body):
    return await (sse(*anthropic.events_of(MESSAGE)) if body.get("stream") else reply(MESSAGE))(request, body)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        claude, gpt, local = ScriptedUpstream(default=claude_answers), ResponsesSimulator(), ScriptedUpstream()
        claude.url, local.url = await rig.serve(claude.app()), await rig.serve(local.app())
        at_anthropic = {"type": "anthropic", "url": claude.url, "api_key": "sk-ant"}
        at_openai = {"type": "openai", "url": f"{await rig.serve(gpt.app())}/v1", "api_key": gpt.key}
        models = {"claude": "claude-small", "big": "claude-big", "backed": "claude-small"}
        upstreams = [
            {"name": "claude", "models": models, "allow": "claude-*", "deny": "claude-secret"} | at_anthropic,
            {"name": "gpt", "api": "responses", "models": {"gpt": REASONER}, "allow": "gpt-image-*"} | at_openai,
            {"name": "gpt-chat", "models": {"gpt-chat": REASONER}} | at_openai,
            {"name": "open-gpt", "api": "responses", "models": {"open-gpt": REASONER}, "shared_state": True}
            | at_openai,
            local.config("local", models={"backed": {}}),
            {"name": "open-claude", "allow": "open-claude", "shared_state": True} | at_anthropic | {"api_key": "sk-2"},
        ]
        entries = [
            *(keys("ann") + keys("bob") + keys("unlogged", bodies=False)),
            *(keys("denied", deny=["claude-big", "gpt-image-2"]) + keys("member", team="small")),
        ]
        teams = [{"name": "small", "allow": ["claude", "gpt", "backed"]}]
        yield await rig.gateway(tmp_path_factory.mktemp("account"), upstreams, keys=entries, teams=teams), claude, gpt


@pytest.fixture
def claude(running):
    running[1].requests.clear()
    return running[1]


@pytest.fixture
def gpt(running):
    return reset(running[2])


@pytest.fixture
def messages(running, claude):
    def post(key="ann", headers=None, path="/v1/messages", **fields):
        return running[0].post(
            path, {"model": "claude", "max_tokens": 9, "messages": HELLO} | fields, secret(key), headers
        )

    return post


@pytest.fixture
def respond(running, gpt):
    return lambda key="ann", **fields: running[0].post(
        "/v1/responses", {"model": "gpt", "input": HELLO} | fields, secret(key)
    )


@pytest.mark.parametrize(
    "field",
    [
        {"container": "container_x"},
        {"container": {"id": "container_x"}},
        {"container": {"skills": [{"type": "custom", "skill_id": "skill_x"}]}},
        {"thread": {"type": "continue", "previous_message_id": "msg_x"}},
        {"messages": document("file_x")},
        {"messages": [{"role": "user", "content": [{"type": "container_upload", "file_id": "file_x"}]}]},
    ],
)
async def test_state_at_anthropic_needs_shared_state(messages, claude, field):
    refused = await messages(**field)
    assert refused.status == 400 and "shared_state" in refused.json["error"]["message"]
    assert (await messages(path="/v1/messages/count_tokens", **field)).status == 200 and not claude.requests
    assert (await messages(model="open-claude", **field)).status == 200
    assert claude.requests[0].body.items() >= field.items()


@pytest.mark.parametrize(
    "field",
    [
        {"conversation": "conv_x"},
        {"conversation": {"id": "conv_x"}},
        {"prompt": {"id": "pmpt_x"}},
        {"tools": [{"type": "file_search", "vector_store_ids": ["vs_x"]}]},
        {"tools": [{"type": "code_interpreter", "container": "cntr_x"}]},
        {"tools": [{"type": "code_interpreter", "container": {"type": "auto", "file_ids": ["file-x"]}}]},
        {"tools": [{"type": "mcp", "server_label": "inside", "tunnel_id": "tunnel_x"}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file-x"}]}]},
        {"input": [*HELLO, {"type": "configuration_update", "tools": [{"type": "shell", "container_id": "cntr_x"}]}]},
        {"input": [*HELLO, {"type": "image_generation_call", "id": "ig_x"}]},
    ],
)
async def test_state_at_openai_needs_shared_state(respond, gpt, field):
    refused = await respond(**field)
    assert refused.status == 400 and "shared_state" in refused.json["error"]["message"] and not gpt.requests
    assert (await respond(model="open-gpt", **field)).status == 200
    assert gpt.requests[0].body.items() >= field.items()


@pytest.mark.parametrize("model", ["gpt", "gpt-chat", "open-gpt"])
async def test_a_chats_file_is_state_too(running, gpt, model):
    content = [{"type": "file", "file": {"file_id": "file-x"}}]
    answer = await running[0].chat(secret("ann"), model=model, messages=[{"role": "user", "content": content}])
    assert (answer.status, len(gpt.requests)) == ((200, 1) if model == "open-gpt" else (400, 0))


async def test_what_only_looks_like_state_passes(messages, respond):
    schema = {"type": "object", "properties": {"file_id": {"const": "x"}}, "default": {"file_id": "x", "model": "m"}}
    turns = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "fallback", "to": {"model": "m"}}, MESSAGE["content"][1]]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "Done"}]},
    ]
    skills = {"skills": [{"type": "anthropic", "skill_id": "xlsx"}]}
    assert (
        await messages(messages=turns, tools=[{"name": "echo", "input_schema": schema}], container=skills)
    ).status == 200
    tools = [{"type": "function", "name": "echo", "parameters": schema}]
    assert (await respond(tools=tools, metadata={"conversation": "c", "model": "m"})).status == 200


@pytest.mark.parametrize(("key", "stream"), [("ann", False), ("unlogged", True)])
async def test_an_id_from_anthropic_is_for_the_key_that_was_given_it(running, messages, key, stream):
    await messages(key, stream=stream)
    await running[0].stop()
    await running[0].start()
    thread = {"type": "continue", "previous_message_id": "msg_given"}
    for field in ({"container": "container_given"}, {"thread": thread}, {"messages": document("file_w")}):
        assert [(await messages(each, **field)).status for each in (key, "bob")] == [200, 400]
    assert (await messages(key, messages=document("file_echoed"))).status == 400  # a model can be made to write any


async def test_an_id_from_openai_is_for_the_key_that_was_given_it(respond, gpt):
    gpt.extra_items += [
        {"id": "ci_1", "type": "code_interpreter_call", "container_id": "cntr_given", "code": "1"},
        {"id": "mcpl_1", "type": "mcp_list_tools", "tools": [{"name": "a", "_meta": {"container_id": "cntr_listed"}}]},
    ]
    await respond()
    for key, container, status in (("ann", "cntr_given", 200), ("bob", "cntr_given", 400), ("ann", "cntr_listed", 400)):
        assert (await respond(key, tools=[{"type": "code_interpreter", "container": container}])).status == status


async def test_given_ids_are_copied_written_and_erased_on_both_engines(tmp_path, claude, postgres_url):
    async def status(key, **fields):
        body = {"model": "claude", "max_tokens": 9, "messages": HELLO} | fields
        return (await gateway.post("/v1/messages", body, secret(key))).status

    async def is_erased(key):
        assert await status(key, container="container_given") == 200
        assert (await gateway.command("erase", "--key", key, "--yes")).returncode == 0
        return await status(key, container="container_given") == 400

    upstream = {"name": "claude", "type": "anthropic", "url": claude.url, "api_key": "sk-ant"}
    async with Rig() as rig:
        gateway = await rig.gateway(tmp_path, [upstream], keys=keys("ann") + keys("bob"))
        assert [await status("ann"), await status("bob")] == [200, 200] and await is_erased("bob")
        await gateway.stop()
        assert (await gateway.command("copy-log", postgres_url)).returncode == 0
        gateway.write_config(gateway.config | {"audit": {"database": postgres_url}})
        await gateway.start()
        assert await status("bob") == 200 and await is_erased("bob") and await is_erased("ann")


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
async def test_given_ids_outlast_the_content_but_not_the_request(tmp_path, claude, request, engine):
    async def count_after_pruning(**keep):
        gateway.write_config(gateway.config | {"audit": audit | keep})
        assert (await gateway.command("prune")).returncode == 0
        return len(log.query("SELECT digest FROM provider_id"))

    async def when_erased(request, body):
        await is_erased.wait()
        return await claude_answers(request, body)

    log = AnyLog(request.getfixturevalue("postgres_url") if engine == "postgres" else tmp_path / "log.db")
    audit, is_erased = {"database": str(log.location)}, asyncio.Event()
    upstream = {"name": "claude", "type": "anthropic", "url": claude.url, "api_key": "sk-ant"}
    body = {"model": "claude", "max_tokens": 9, "messages": HELLO}
    async with Rig() as rig:
        gateway = await rig.gateway(tmp_path, [upstream], keys=keys("ann") + keys("bob"), audit=audit)
        await gateway.post("/v1/messages", body, secret("ann"))
        claude.script.append(when_erased)
        running = asyncio.create_task(gateway.post("/v1/messages", body, secret("bob")))
        await until(lambda: len(claude.requests) == 2)
        assert (await gateway.command("erase", "--key", "bob", "--yes")).returncode == 0
        is_erased.set()
        assert (await running).status == 200
        await gateway.stop()
        assert [await count_after_pruning(keep_bodies_days=0), await count_after_pruning(keep_days=0)] == [3, 0]


async def test_a_large_request_is_held_to_the_same_rules(respond, gpt):
    large = {"metadata": {"note": "x" * 300_000}}
    assert (await respond(**large)).status == 200
    assert (await respond(conversation="conv_x", **large)).status == 400
    assert (await respond("denied", moderation={"model": "gpt-image-2"}, **large)).status == 403


@pytest.mark.parametrize("field", ["conversation", "prompt"])
async def test_chat_cannot_stand_in_for_a_stored_conversation(respond, gpt, field):
    refused = await respond(model="gpt-chat", **{field: {"id": "x"}})
    assert (refused.status, refused.json["error"]["param"]) == (400, field) and not gpt.requests


async def test_another_upstream_answers_unless_the_state_is_the_conversation(messages):
    moved = await messages(model="backed", container="container_x")
    assert moved.headers["x-gateway-upstream"] == "local" and "container" in dropped(moved)
    assert (await messages(model="backed", thread={"type": "continue", "previous_message_id": "msg_x"})).status == 400


async def test_who_pays_and_diagnostics_are_dropped_and_named(messages, claude, respond, gpt):
    headers = {"anthropic-workspace-id": "wrkspc_x", "anthropic-user-profile-id": "u", "anthropic-beta": "b"}
    fields = {"billing_policy": "other", "diagnostics": {"previous_message_id": "msg_x"}}
    names = {"billing_policy", "diagnostics.previous_message_id", "anthropic-workspace-id", "anthropic-user-profile-id"}
    assert dropped(await messages(headers=headers, **fields)) == names
    assert not dropped(await messages(model="open-claude", headers=headers, **fields))
    kept, shared = claude.requests
    assert [name for name in headers if name in kept.headers] == ["anthropic-beta"]
    assert "billing_policy" not in kept.body and kept.body["diagnostics"] == {}
    assert shared.body.items() >= fields.items() and all(name in shared.headers for name in headers)

    answer = await respond(access_programs={"cyber": "x"}, prompt_cache_options={"comparison_response_id": "resp_x"})
    assert dropped(answer) == {"access_programs", "prompt_cache_options.comparison_response_id"}
    assert "access_programs" not in gpt.requests[0].body and gpt.requests[0].body["prompt_cache_options"] == {}


@pytest.mark.parametrize(
    ("key", "name"),
    [("denied", "big"), ("denied", "claude-big"), ("member", "big"), ("ann", "claude-secret"), ("ann", "x")],
)
async def test_a_second_claude_obeys_allow_and_deny(messages, claude, key, name):
    for field in ({"tools": [ADVISOR | {"model": name}]}, {"fallbacks": [{"model": "claude"}, {"model": name}]}):
        assert (await messages(key, **field)).status == 403
        assert (await messages(key, model="backed", **field)).headers["x-gateway-upstream"] == "local"
    assert not claude.requests


async def test_an_allowed_second_model_gets_the_upstreams_name(messages, claude):
    await messages(tools=[ADVISOR | {"model": "big"}], fallbacks=[{"model": "claude-other", "max_tokens": 5}])
    assert claude.requests[0].body["tools"] == [ADVISOR | {"model": "claude-big"}]
    assert claude.requests[0].body["fallbacks"] == [{"model": "claude-other", "max_tokens": 5}]


async def test_a_models_name_in_other_letters_does_not_come_last(messages, claude):
    await messages(Model="claude-secret")
    assert [name for name in claude.requests[0].body if name.lower() == "model"] == ["Model", "model"]


async def test_the_provider_picks_a_model_only_where_all_are_allowed(tmp_path, claude):
    upstream = {"name": "claude", "type": "anthropic", "url": claude.url, "api_key": "sk-ant"}
    entries = keys("ann") + keys("denied", deny="x") + keys("few", allow="claude*")
    body = {"model": "claude", "max_tokens": 9, "messages": HELLO, "fallbacks": "default"}
    async with Rig() as rig:
        gateway = await rig.gateway(tmp_path, [upstream], keys=entries)
        statuses = [(await gateway.post("/v1/messages", body, secret(key))).status for key in ("ann", "denied", "few")]
    assert statuses == [200, 403, 403]


@pytest.mark.parametrize(
    "field",
    [
        {"tools": [{"type": "image_generation", "model": "gpt-image-2"}]},
        {"tools": [{"type": "image_generation"}]},
        {"tools": [{"type": "image_generation", "model": "gpt-image-1", "svg": {"model": "gpt-image-2"}}]},
        {
            "input": [
                {"type": "additional_tools", "tools": [{"type": "image_generation", "model": "gpt-image-2"}]},
                *HELLO,
            ]
        },
        {"moderation": {"model": "gpt-image-2"}},
        {"models": ["gpt", "gpt-image-2"]},
        {"input": [*HELLO, {"type": "configuration_update", "model": "gpt-image-2"}]},
    ],
)
async def test_a_second_model_at_openai_obeys_them_too(respond, gpt, field):
    refused = await respond("denied", **field)
    assert (refused.status, refused.json["error"]["code"]) == (403, "model_not_allowed") and not gpt.requests
    assert (await respond("denied", tools=[{"type": "image_generation", "model": "gpt-image-1"}])).status == 200
