"""The targets for what the log makes of content: masking, and the rows of tool calls."""

import base64
import functools
from random import Random

from msgspec import Struct

from gateway.audit.tool_calls import arguments_at, calls_in
from gateway.core.jsonio import dumps, loads, loads_or_none
from gateway.transcripts.messages import read_choices
from testbed.fuzz.mutation import Mutator, places_in, words_in
from testbed.fuzz.replies import FAMILIES, OUTPUTS
from testbed.fuzz.requests import REQUESTS
from testbed.fuzz.rig import LOG
from testbed.fuzz.traffic import Traffic, any_route, reply_of, request_mutator, seeds_for

_CARD = "4111111111111111"
_SECRETS = (
    _CARD,
    "4111 1111 1111 1111",
    "ghp_" + "aB3dE6gH9" * 4,
    'password: "x7!Kq2\\\\z9Lp"',
    "postgres://ann:k9Vz2mQ7xLr4@db.corp.net/x",
    "ann@example.org",
    "DE89 3704 0044 0532 0130 00",
    "PROJ-é1234",
)
_MAX_REPEATS = 200  # masking ten thousand matches takes a second
_GUARDS = [
    {"name": "all", "detect": ["secrets", "email", "card", "iban"], "action": "record", "mask": True},
    {"name": "own", "pattern": r"PROJ-\S+", "action": "record", "mask": True},
]
# `erase` goes by the first, and the others are an upstream's own labels.
_NEVER_MASKED = {"end_user", "upstream_request_id", "billed", "call_id"}
_STORED = (
    "SELECT * FROM requests WHERE id = :id",
    "SELECT * FROM attempts WHERE request_id = :id",
    "SELECT * FROM tool_calls WHERE request_id = :id",
)


class Guarded(Traffic):
    def run(self, invent=None):
        served = super().run(invent)
        for query in _STORED:
            for row in LOG.connection.objects(query, id=served.headers["x-request-id"]):
                for column in row.keys() - _NEVER_MASKED:
                    assert not any(f" {secret} " in str(row[column]) for secret in _SECRETS), f"{column} has a secret"
        return served


class LoggedReply(Struct):
    data: str  # as Latin-1

    def run(self):
        if type(reply := loads_or_none(self.data.encode("latin-1"))) is dict:
            read_choices(reply)
            for call in calls_in(reply):
                assert type(call.name) is str and all(type(field) is str or field is None for field in call)
                assert call.path is None or arguments_at(call.path, reply) is not None, "the path leads nowhere"


def damaged_secrets(random: Random):
    """Secrets stand anywhere in the request, and in what the upstream says."""
    route, family = any_route(random), random.choice(list(FAMILIES.values()))
    sent = _with_secrets(random.choice(REQUESTS[route]) | {"stream": random.random() < 0.5}, random)
    body = dumps(request_mutator(_MAX_REPEATS).mutate(sent, random) if random.random() < 0.5 else sent)

    def invent(path, sent):
        is_refused = sent and random.random() < 0.2
        seed = random.choice(family.refusals if is_refused else seeds_for(family, path, sent))
        return reply_of(seed._replace(value=_with_secrets(seed.value, random)) if sent else seed)

    case = Guarded([random.choice(family.settings)], route, body.decode("latin-1"), settings={"guards": _GUARDS})
    return case, functools.partial(case.run, invent)


def damaged_tool_calls(random: Random):
    seeds, mutator = _logged_replies()
    case = LoggedReply(dumps(mutator.mutate(random.choice(seeds), random)).decode("latin-1"))
    return case, case.run


def _with_secrets(value, random):
    value = loads(dumps(value))
    places = [(holder, key) for holder, key in places_in(value) if type(holder[key]) is str]
    if random.random() < 0.8:  # or most would end at the first check
        places = [(holder, key) for holder, key in places if key not in ("model", "type", "role")]
    for holder, key in random.choices(places, k=random.choice((1, 2, 4))) if places else ():
        secret, roll = f" {random.choice(_SECRETS)} ", random.random()
        if roll < 0.6:
            holder[key] += secret
        elif roll < 0.8:
            holder[key] = dumps({"note": secret, "card": int(_CARD)}).decode()
        elif roll < 0.9:
            holder[key] = f"data:text/plain;base64,{base64.b64encode(secret.encode()).decode()}"
        elif type(holder) is dict:
            holder[secret] = holder[key]
    return value


@functools.cache
def _logged_replies():
    function = {"name": "weather", "arguments": "{}"}
    messages = [
        {"tool_calls": [{"id": "call_1", "function": function}, {"id": "call_2", "custom": {"input": "ls"}}]},
        {"function_call": function, "executed_tools": [{"type": "search", "arguments": "{}"}]},
        {"provider_blocks": [{"type": "mcp_tool_use", "id": "a", "name": "b", "server_name": "c", "input": {}}]},
    ]
    messages += (messages[0] | {"output_items": output} for output in OUTPUTS)
    seeds = [{"choices": [{"message": {"role": "assistant"} | message}]} for message in messages]
    return seeds, Mutator(seeds, words_in("audit/tool_calls.py", "transcripts/messages.py"))
