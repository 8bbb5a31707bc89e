"""What can be fuzzed. A target takes a source of randomness, and gives a case with the work that runs it."""

from functools import partial
from random import Random

from testbed.fuzz import batches, files, guarded, keys, mcp, relayed, traffic
from testbed.fuzz.replies import FAMILIES

_DIALECTS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "embeddings": "/v1/embeddings",
    "responses": "/v1/responses",
    "compaction": "/v1/responses/compact",
    "messages": "/v1/messages",
    "count_tokens": "/v1/messages/count_tokens",
    "goinfer": "/goinfer/completion",
}
TARGETS = {
    "sse": files.damaged_events,
    "config": files.damaged_config,
    "gguf": files.damaged_gguf,
    **{name: partial(traffic.damaged_request, route) for name, route in _DIALECTS.items()},
    **{name: partial(traffic.damaged_replies, name) for name in FAMILIES},
    **{name: partial(relayed.damaged_traffic, name) for name in relayed.ROUTES},
    "splice": traffic.resumed_stream,
    "compressed": traffic.compressed_request,
    "masking": guarded.damaged_secrets,
    "tool-calls": guarded.damaged_tool_calls,
    "batch-file": batches.damaged_file,
    "batch-api": batches.damaged_calls,
    "mcp-client": mcp.damaged_messages,
    "mcp-server": mcp.damaged_replies,
    "sso-token": keys.damaged_token,
    "sso-provider": keys.damaged_provider,
    "admin-api": keys.damaged_rules,
}
_CASES = files.Events, files.ConfigFile, files.GgufFile, traffic.Traffic, guarded.Guarded, guarded.LoggedReply
CASES = {case.__name__: case for case in (*_CASES, batches.BatchJob, mcp.Messages, keys.SignIn, keys.KeyRules)}


def draw(target: str, seed: int, number: int):
    """The same three always give the same case, for as long as the gateway's code stays the same."""
    return TARGETS[target](Random(f"{target} {seed} {number}"))
