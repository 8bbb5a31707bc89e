"""The kinds of load, and which proxies cannot take each."""

from dataclasses import dataclass, field, replace

from bench.bodies import agent, chat, growing_chat, prose, tool_call
from bench.upstream import MODES

CHAT, MESSAGES, MCP = "/v1/chat/completions", "/v1/messages", "/mcp/tools"
GUARDS = {"guards": [{"name": "all", "detect": ["secrets", "email", "card", "iban"], "action": "record"}]}
SEAL = {"audit": {"seal_key": "0123456789abcdef" * 4}}
CACHE = {"keys": [{"name": "key-0", "key": "sk-bench-0", "cache": {"seconds": 3600}}]}
# Every limit is counted, and none is reached.
QUOTA = {"requests_per_minute": 10**9, "tokens_per_minute": 10**12, "budget": {"day": 10**9, "month": 10**9}}
TEAM = QUOTA | {"user_header": "X-User", "per_user": QUOTA}
LIMITS = {
    "teams": [TEAM | {"name": "team-0"}],
    "keys": [QUOTA | {"name": "key-0", "key": "sk-bench-0", "team": "team-0"}],
}


@dataclass(frozen=True)
class Shape:
    title: str
    mode: str  # of the upstream
    connections: int
    bodies: list  # one request, or each turn of a conversation
    path: str = CHAT
    settings: dict = field(default_factory=dict)  # added to the gateway's file
    users: int = 0  # that take turns in the header X-User

    @property
    def upstream(self):
        return MODES[self.mode]

    @property
    def is_paced(self):
        return self.upstream.seconds_per_token > 0

    @property
    def proof(self):
        """Text that a reply holds only if it is whole."""
        if not self.upstream.make_stream:
            return "lazy dog"
        return "event: message_stop" if self.path == MESSAGES else "data: [DONE]"

    def why_not(self, name):
        """Why this contender is left out, if it is."""
        if self.path == MCP and name not in ("gateway", "bare", "nginx"):
            return "it is not set up here for MCP"
        if name == "portkey" and self.upstream.make_stream:
            return "its streams fail on Node 20"
        if name == "litellm" and self.is_paced:
            return "it cannot keep this pace on one core"
        if name == "litellm" and self.path == MESSAGES:
            return "it is set up here for chat completions only"
        if name == "release" and self.settings is CACHE:
            return "it has no cache"
        if name not in ("gateway", "release") and self.settings:
            return "the shape measures a feature of this gateway"
        is_translated = self.path == MESSAGES and self.upstream.type != "anthropic"
        if name in ("bare", "nginx", "smg", "vllm-router") and is_translated:
            return "it passes Messages requests on without translating them"
        return None


STREAMED, AGENT = [chat(stream=True)], [agent(tools=50, calls=20)]
SHAPES = {
    "small": Shape("1 KB prompt, 32 connections", "plain", 32, [chat()]),
    "single": Shape("The same, one connection", "plain", 1, [chat()]),
    "history": Shape("100 earlier messages of 2 KB, 8 connections", "plain", 8, [chat(100)]),
    "new-history": Shape("100 messages of 2 KB, all new, 8 connections", "plain", 8, [chat(100, is_all_new=True)]),
    "burst": Shape("100 chunks arriving at once, 8 connections", "burst", 8, STREAMED),
    "random-burst": Shape("100 chunks at once, each with a random field", "random-burst", 8, STREAMED),
    "paced": Shape("100 streams at 50 tokens a second (per token)", "paced", 100, STREAMED),
    "random-paced": Shape("100 paced streams with a random field (per token)", "random-paced", 100, STREAMED),
    "pool": Shape("Growing chats on a pool of four llama.cpp servers", "llamacpp", 8, growing_chat(turns=20)),
    "agent-translated": Shape("An agent with 50 tools, translated", "burst", 8, AGENT, MESSAGES),
    "agent-passed": Shape("An agent with 50 tools, passed through", "anthropic", 8, AGENT, MESSAGES),
    "mcp": Shape("An MCP call with 1 KB of arguments, 32 connections", "mcp", 32, [tool_call()], MCP),
    "mcp-single": Shape("The same MCP call, one connection", "mcp", 1, [tool_call()], MCP),
}
SHAPES |= {
    f"{name}-{feature}": replace(SHAPES[name], title=f"{SHAPES[name].title}, {wording}", settings=settings)
    for feature, wording, settings in (("guards", "with guards", GUARDS), ("seal", "sealed", SEAL))
    for name in ("small", "history")
}
REPEATED = chat() | {"messages": [{"role": "user", "content": prose("Always the same.", 1000)}]}
SHAPES |= {
    "small-limits": replace(SHAPES["small"], title="1 KB prompt, with limits and a team", settings=LIMITS, users=1),
    "cache-miss": replace(SHAPES["small"], title="1 KB prompt, a miss of the cache", settings=CACHE),
    "cache-hit": Shape("1 KB prompt, a hit of the cache", "plain", 32, [REPEATED], settings=CACHE),
}
