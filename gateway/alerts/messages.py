"""What an alert says, and its form on the wire."""

import base64
import hashlib
import hmac
import html
import time
from typing import NamedTuple

from gateway.config.schema import Receiver, webhook_key
from gateway.core.jsonio import Json, dumps
from gateway.core.periods import ADJECTIVES

_MAX_TEXT_LENGTH = 2000


class Alert(NamedTuple):
    kind: str
    at: str  # as the log writes times
    node: str
    detail: Json


def text_of(alert: Alert) -> str:
    """One line, whatever the names in it hold."""
    text = _ending(alert) if alert.detail.get("over") else _news(alert)
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text[:_MAX_TEXT_LENGTH])


def request_for(receiver: Receiver, alert: Alert) -> tuple[bytes, dict[str, str]]:
    """The body and the headers."""
    if receiver.format == "slack":
        # Slack reads <…> as a link or a mention, even where formatting is off.
        body = dumps({"text": html.escape(text_of(alert), quote=False), "mrkdwn": False, "parse": "none"})
    else:
        at = alert.at.replace(" ", "T") + "Z"
        body = dumps({"kind": alert.kind, "at": at, "node": alert.node, "text": text_of(alert), "detail": alert.detail})
    id, now = f"msg_{hashlib.sha256(dumps(alert)).hexdigest()[:32]}", str(int(time.time()))
    headers = {"Content-Type": "application/json", "webhook-id": id, "webhook-timestamp": now}
    if receiver.secret:
        signature = hmac.digest(webhook_key(receiver.secret), f"{id}.{now}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    return body, headers


def _news(alert: Alert) -> str:
    detail = alert.detail
    match alert.kind:
        case "upstream_down":
            return f"The upstream '{detail['upstream']}' is down: it {detail['reason']}."
        case "spill":
            cause = f"'{detail['upstream']}' is {detail['reason']}"
            return f"Requests are going to '{detail['to']}', which is not private, because {cause}."
        case "budget":
            who = f"A user of the {_owner(detail)}" if detail["per_user"] else f"The {_owner(detail)}"
            budget = f"{ADJECTIVES[detail['period']]} budget of {detail['budget']:,.12g}"
            return f"{who} has spent {detail['percent']}% of a {budget}."
        case "key_expiring":
            return f"The {_owner(detail)} is about to expire: {detail['expires']}."
        case "guard":
            sender = f" of the key '{detail['key']}'" if detail["key"] else ""
            found = f"The guard '{detail['guard']}' ({detail['action']}) matched `{detail['detector']}`"
            return f"{found} in the request {detail['request']}{sender}."
        case "node_lost":
            return f"The gateway '{detail['node']}' has died, or has lost the database."
        case "log_unwritable":
            fate = "refused" if detail["on_failure"] == "refuse" else "served without a record"
            return f"The gateway '{detail['node']}' cannot write the audit log. Requests are {fate}."
        case "tool_changed":
            what = f"The tool '{detail['tool']}'" if detail["tool"] else "The instructions"
            news = "appeared" if detail["change"] == "new" else "changed"
            return f"{what} of the MCP server '{detail['server']}' {news}. `gateway mcp list` shows what is withheld."
        case "database_recovered":
            return (
                f"The database has crashed, or a replica has taken its place, and may lack what was done after"
                f" {detail['whole_until']} UTC. Repeat every erasure, `user disable` and revocation since then."
            )
    return f"This is a test from the gateway '{alert.node}'."


def _ending(alert: Alert) -> str:
    return {
        "upstream_up": "The upstream '{upstream}' is up again.",
        "spill": "Requests for '{upstream}' have stopped going to upstreams that are not private.",
        "node_lost": "The gateway '{node}' is running again.",
        "log_unwritable": "The gateway '{node}' can write the audit log again.",
    }[alert.kind].format_map(alert.detail)


def _owner(detail: Json) -> str:
    return f"key '{detail['key']}'" if "key" in detail else f"team '{detail['team']}'"
