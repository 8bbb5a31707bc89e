"""Sentences about a request that `gateway show` and the dashboard both say."""

from gateway.core.jsonio import Json

UNTRANSLATED = "Only an upstream that speaks the client's own API is sent these."

_WHY_MISSING = {
    "erased": "it was erased",
    "pruned": "it was pruned, as the retention settings ask",
    "not_kept": "`bodies: false` applied to it",
    "refused": "it was refused before its body was kept",
}
_ACTIONS = {"record": "noted it", "keep_private": "kept the request private", "block": "blocked the request"}


def why_no_content(request: Json) -> str:
    # Rows from before the cause was recorded have none.
    cause = _WHY_MISSING.get(request["content_missing"], "it was not kept, or has been pruned or erased")
    return f"The log holds no content for this request: {cause}."


def what_was_found(finding: Json) -> str:
    action = _ACTIONS.get(finding["action"], finding["action"])
    return f"found {finding['detector']} and {action}"


def where_found(finding: Json) -> str:
    """Messages are counted from 1 for people, and from 0 in the views."""
    return "outside the messages" if finding["position"] is None else f"in message {finding['position'] + 1}"
