"""Requests of many shapes and endings, which between them fill every view. They go with varied_traffic.yaml."""

import json
from pathlib import Path

from testbed.scripted import ANSWER, CUT, ROLE, USAGE, completion, failure, reply, sse, text
from tests.support.faults import said
from tests.support.guard_samples import EMAIL

CONFIG = Path(__file__).with_suffix(".yaml").read_text()
SYSTEM = {"role": "system", "content": "Answer briefly."}
ANSWERED = {"role": "assistant", "content": ANSWER}
REMINDER = "<system-reminder>Mind the style guide.</system-reminder>"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
# Claude Code's `metadata.user_id`, since its version 2.1.78 and before.
DEVICE, ACCOUNT, SESSION = "d3" * 32, "11111111-2222-4333-8444-555555555555", "66666666-7777-4888-9999-000000000000"
CLAUDE_CODE_USER = json.dumps(
    {"device_id": DEVICE, "account_uuid": ACCOUNT, "session_id": SESSION}, separators=(",", ":")
)
OLDER_CLAUDE_CODE_USER = f"user_{DEVICE}_account_{ACCOUNT}_session_{SESSION}"


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


class Traffic:
    """Each request has a label, which it sends as its `x-request-id`."""

    def __init__(self, installation):
        self._installation = installation
        self.ids = {}  # by label
        self.secrets = {}  # of the managed keys
        self.response_ids = []

    async def send(self, label, body, path="/v1/chat/completions", key="sk-app", headers=None, box=None, status=200):
        """`box` is what that upstream does with it, if not its usual answer."""
        self._installation.box.script = [box] if box else []
        body = {"model": "chat"} | body if isinstance(body, dict) else body
        headers = {"User-Agent": "tests", "x-request-id": label} | (headers or {})
        answer = await self._installation.gateway.post(path, body, key, headers)
        assert answer.status == status, (label, answer.body)
        self.ids[label] = answer.id
        return answer

    async def chat(self, label, content, model="chat", **options):
        return await self.send(label, {"model": model, "messages": said(content)}, **options)

    async def make_keys(self):
        """Before the gateway starts, so that it need not be waited for to learn of them."""

        async def key(*arguments):
            return (await self._installation.output("key", *arguments)).strip()

        self.secrets["before_rotation"] = await key("add", "rotated", "--team", "research", "--set", "allow=[chat]")
        self.secrets["rotated"] = await key("rotate", "rotated")
        self.secrets["revoked"] = await key("add", "revoked", "--expires", "2099-01-01")

    async def send_all(self):
        await self._conversations()
        await self._awkward_content()
        await self._other_dialects()
        await self._failures_and_refusals()
        await self._spending()
        await self._managed_keys()

    async def _conversations(self):
        ann = {"key": "sk-support", "headers": {"X-User": "ann"}}
        first = [SYSTEM, *said("Where is my refund? Grüße 🙂")]
        await self.send("first_turn", {"messages": first, "temperature": 0.5, "seed": 2**63 - 1}, **ann)
        await self.send("second_turn", {"messages": [*first, ANSWERED, *said("And when?")], "stream": True}, **ann)
        await self.send("edited_turn", {"messages": [*first, ANSWERED, *said("And how?")]}, **ann)

        ticket = {"headers": {"x-conversation-id": "ticket-881"}}
        asked, called = said("Is it raining?"), {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]}
        result = {"role": "tool", "tool_call_id": "call_1", "content": '{"sky": "drizzle"}'}
        calls = reply(completion(called, "tool_calls"))
        await self.send("tool_call", {"messages": asked, "tools": TOOLS}, box=calls, **ticket)
        await self.send("tool_result", {"messages": [*asked, called, result], "tools": TOOLS}, **ticket)
        await self.chat("same_name_other_key", "Is it snowing?", key="sk-zurich", **ticket)

    async def _awkward_content(self):
        await self.chat("one_part", parts("Only part"))
        await self.chat("several_parts", parts("First part", "Second part"))
        await self.chat("image_first", [IMAGE, *parts("What is this?")])
        await self.chat("image_alone", [IMAGE])
        await self.chat("reminder", f"{REMINDER}Typed after a reminder")
        await self.chat("reminder_as_part", parts(REMINDER, "Typed after a reminder's part"))
        await self.send("trailing_system", {"messages": [*said("Typed before a system message"), SYSTEM]})
        await self.send("system_alone", {"messages": [SYSTEM]})
        await self.chat("nul", "Before\0after, and a written \\u0000", box=reply(completion({"content": "Re\0ply"})))
        await self.chat("non_ascii", "STRASSE İstanbul ΚΟΣΜΟΣ 退款 \u2028 " + "🙂é" * 150, key="sk-zurich")
        await self.chat("markup", '=1+1, 100% "quoted" a_b \\ <b>\x1b[31m\r\nnext line')
        await self.chat("empty", "")
        await self.send("numeric_user", {"messages": said("From a number"), "user": 1042}, status=400)
        await self.send("numeric_user_id", {"messages": said("From an id"), "metadata": {"user_id": 1042}})
        await self.send("named_user", {"messages": said("From a name"), "user": "Åsa O'Neil"})
        await self.chat("without_bodies", "Never stored", key="sk-discreet")
        await self.chat("recorded_finding", f"Write to {EMAIL}")
        await self.send("two_findings", {"messages": [*said("See PLAN-7"), ANSWERED, *said(f"Tell {EMAIL}")]})

    async def _other_dialects(self):
        completes = reply(completion(choices=[{"index": 0, "text": " a time", "finish_reason": "length"}]))
        vectors = [{"object": "embedding", "index": index, "embedding": [0.5, 0.25]} for index in range(2)]
        embeds = reply({"object": "list", "data": vectors, "usage": {"prompt_tokens": 2, "total_tokens": 2}})
        await self.send("bare_prompt", {"prompt": "Once upon"}, "/v1/completions", box=completes)
        await self.send("bare_reminder", {"prompt": f"{REMINDER}Twice upon"}, "/v1/completions", box=completes)
        await self.send("token_prompt", {"prompt": [1, 2, 3]}, "/v1/completions", box=completes)
        await self.send("embedding", {"model": "embed", "input": ["One", "Two words"]}, "/v1/embeddings", box=embeds)

        for label, user in (("claude_code", CLAUDE_CODE_USER), ("older_claude_code", OLDER_CLAUDE_CODE_USER)):
            body = {"system": parts("You write code."), "messages": said(parts(REMINDER, f"Fix the build, {label}"))}
            await self.send(label, body | {"max_tokens": 9, "metadata": {"user_id": user}}, "/v1/messages")
        numbered = {"messages": said("From a number, served"), "max_tokens": 9, "user": 1042}
        await self.send("numeric_user_served", numbered, "/v1/messages")

        stored = await self.send("stored_response", {"input": "Remember the heron"}, "/v1/responses")
        follow_up = {"input": "Which bird?", "previous_response_id": stored.json["id"]}
        self.response_ids = [stored.json["id"], (await self.send("follow_up", follow_up, "/v1/responses")).json["id"]]

    async def _failures_and_refusals(self):
        await self.chat("failover", "Is anyone there?", box=failure(503, "Loading model"))
        await self.chat("failed", "Odd", box=failure(400, "Cannot parse 'Odd'"), status=400)
        await self.send("truncated", {"messages": said("Go on"), "stream": True}, box=sse(ROLE, text("Half an"), CUT))
        await self.chat("blocked", "About PROJ-1234", status=403)
        await self.chat("wrong_key", "Let me in", key="sk-wrong", status=401)
        await self.chat("unknown_model", "Anyone?", model="nönesuch", status=404)
        await self.send("not_json", b"{not JSON", status=400)
        await self.send("malformed", {"messages": "Not a list"}, status=400)

    async def _spending(self):
        cached = USAGE | {"prompt_tokens_details": {"cached_tokens": 4}}
        self._installation.cloud.script = [reply(completion(usage=cached))]
        await self.chat("cached", "Seen before", "paid")
        await self.chat("key_spend", "Spend the key's", "paid", key="sk-spender")
        await self.chat("over_budget", "Once more", "paid", key="sk-spender", status=429)
        await self.chat("team_spend", "Spend the team's", "paid", key="sk-lab")
        await self.chat("user_spend", "Spend the user's", "paid", key="sk-support", headers={"X-User": "bob"})

    async def _managed_keys(self):
        await self.chat("rotated_key", "With the new secret", key=self.secrets["rotated"])
        await self.chat("revoked_key", "Before the revocation", key=self.secrets["revoked"])
        revoked = await self._installation.gateway.post("/admin/keys/revoked", key="sk-ops", method="DELETE")
        assert revoked.status == 200, revoked.body
