"""Whether a stored request is what its tag or its links say. The sealer, erasure and `verify` all ask here."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gateway.audit.record import INTERRUPTION
from gateway.audit.seal.format import (
    END_COLUMNS,
    NO_CONTENT,
    REQUEST_COLUMNS,
    UNKNOWN_CONVERSATION,
    Content,
    Facts,
    Proof,
    SealKey,
    changes_of,
    commit_to_content,
    commit_to_sender,
    digest_of,
    facts_of,
    named,
)
from gateway.audit.seal.tables import Entry, StoredRequest
from gateway.core.jsonio import Json

MALFORMED = (TypeError, ValueError, AttributeError, KeyError)  # SQLite lets any column hold any value


class Verdict(NamedTuple):
    problem: str | None  # the rest of a sentence about the request
    is_waiting: bool = False  # it is authentic, and the chain does not have it as it is now
    facts: Facts | None = None
    sender: bytes | None = None  # a commitment that also covers the conversation, to replace one that does not


def latest(history: Iterable[Entry], *kinds: str) -> Entry | None:
    found = None
    for entry in history:
        if entry.kind in kinds:
            found = entry
    return found


def stored_facts(request: StoredRequest) -> Facts:
    return facts_of(named(REQUEST_COLUMNS, request.columns), request.attempts, request.findings, request.tool_calls)


def judge(key: SealKey, request: StoredRequest, history: list[Entry]) -> Verdict:
    """All but its content, which `content_problem` looks at."""
    try:
        return _judge(key, request, history)
    except MALFORMED:
        return Verdict("was changed: it holds a value that no gateway writes")


def _judge(key: SealKey, request: StoredRequest, history: list[Entry]) -> Verdict:
    proof, sealed = request.proof, latest(history, "request")
    if history and history[0].name != request.id:
        return Verdict(f"was moved or added: it is in the place of {history[0].name}")
    if latest(history, "deleted"):
        return Verdict("was added again after retention had deleted it")
    if proof is None:
        return Verdict("was changed: its proof was removed" if history else "was added without the key")
    facts = stored_facts(request)
    if added := latest(history, "tool_calls"):  # it is from before they were rows, so they have a link of their own
        if added.digest != digest_of(facts.tool_calls):
            return Verdict("was changed: its tool calls are not as they were sealed")
        facts = facts._replace(tool_calls=[])
    is_waiting = sealed is None or proof.version > sealed.version
    if is_waiting and not _has_true_tag(key, facts, proof):
        return Verdict(
            "was changed" if sealed else "was added or moved without the key, or changed before it was sealed"
        )
    if sealed and not is_waiting and sealed.digest != facts.digest(proof.sender, proof.content):
        return Verdict("was changed: its row, attempts, findings or tool calls are not as they were sealed")
    if latest(history, "erased"):
        is_gone = not request.provider_ids and all(value is None for value in (proof.sender_salt, *request.sender))
        return Verdict(None if is_gone else "was changed: it has a sender, although it was erased", is_waiting, facts)
    if proof.sender_salt is not None:
        sender = commit_to_sender(proof.sender_salt, request.sender, request.provider_ids)
        if sender == proof.sender:
            return Verdict(None, is_waiting, facts)
        provisional = (*request.sender[:2], UNKNOWN_CONVERSATION)
        if is_waiting and commit_to_sender(proof.sender_salt, provisional, request.provider_ids) == proof.sender:
            return Verdict(None, is_waiting, facts, sender)
    return Verdict("was changed: its end_user, client_ip, conversation_id or provider's ids are not as written")


def content_problem(request: StoredRequest, verdict: Verdict, content: Content, history: list[Entry]) -> str | None:
    """For a request in which `judge` found nothing wrong."""
    proof, facts = request.proof, verdict.facts
    assert proof and facts
    if removal := latest(history, "erased", "pruned"):
        is_gone = (
            content == NO_CONTENT
            and proof.content_salt is None
            and digest_of(request.content_missing) == removal.digest
            and changes_of(request.attempts) == [attempt.get("changes") for attempt in facts.attempts]
        )
        return None if is_gone else f"was changed: it is not as it was left when it was {removal.kind}"
    try:
        salt = proof.content_salt
        if salt and commit_to_content(salt, request.content_missing, content, request.attempts) == proof.content:
            return None
    except MALFORMED:
        pass
    if content.body is None and request.content_missing in (None, "erased", "pruned"):
        return "was changed: its content was removed without the key"
    return "was changed: its content is not as it was written"


def _has_true_tag(key: SealKey, facts: Facts, proof: Proof) -> bool:
    def is_tagged(facts: Facts) -> bool:
        return key.has_signed(proof.tag, "request", proof.version, facts.digest(proof.sender, proof.content))

    return is_tagged(facts) or (_is_marked_interrupted(facts) and is_tagged(_while_running(facts)))


def _is_marked_interrupted(facts: Facts) -> bool:
    """Whether its end is exactly the one that either engine gives to a dead gateway's request."""
    expected: Json = {"outcome": "interrupted", "error": INTERRUPTION}
    for attempt in facts.attempts:
        if attempt["outcome"] == "running":
            return False
        expected |= {name: attempt.get(name) for name in ("upstream", "upstream_model")}
        if "cost_source" in attempt:
            expected["cost_source"] = attempt["cost_source"]
        if "prompt_tokens" in attempt:
            expected |= {"prompt_tokens": attempt["prompt_tokens"], "usage_estimated": 1}
    end = {name: value for name, value in facts.request.items() if name in END_COLUMNS or name == "outcome"}
    costs = [attempt["cost"] for attempt in facts.attempts if "cost" in attempt]
    if costs and not math.isclose(end.pop("cost", -1), sum(costs), rel_tol=1e-12):  # the order of a sum is not fixed
        return False
    return end == expected


def _while_running(facts: Facts) -> Facts:
    def running(row: Json, added_since: Iterable[str]) -> Json:
        return {name: value for name, value in row.items() if name not in added_since} | {"outcome": "running"}

    attempts = [
        running(each, ["error"]) if (each["outcome"], each.get("error")) == ("interrupted", INTERRUPTION) else each
        for each in facts.attempts
    ]
    return facts._replace(request=running(facts.request, END_COLUMNS), attempts=attempts)
