"""A verifier written from docs/reference/seal.md alone, with no gateway code, for a log with nothing unsealed."""

import hashlib
import hmac
import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

from msgspec.msgpack import encode

from testbed.harness import ROOT
from testbed.postgres import query


def listed_on_the_page(table):
    page = (ROOT / "docs/reference/seal.md").read_text()
    return sorted(re.findall(r"`(\w+)`", re.search(rf"^\| `{table}` \|(.*)", page, re.MULTILINE)[1]))


def plain(value):
    if isinstance(value, datetime):
        return value.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
    if isinstance(value, str):
        return value.replace("\0", "\u2400")
    return int(value) if isinstance(value, bool | float) and value == int(value) else value


def rows(log, sql):
    if log.is_postgres:
        found = query(log.location, sql)
    else:
        with closing(sqlite3.connect(log.location)) as connection:
            connection.row_factory = sqlite3.Row
            found = connection.execute(sql).fetchall()
    return [{name: plain(value) for name, value in dict(row).items()} for row in found]


def sha256(data):
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).digest()


def mac(key, *values):
    return hmac.digest(key, encode(values), "sha256")


def as_map(table, row):
    return {name: row[name] for name in listed_on_the_page(table) if row[name] is not None}


def verified_head(log, secret):
    key = secret.encode()
    (seal,) = rows(log, "SELECT * FROM seal")
    assert seal["mac"] == mac(key, "state", seal["state"])
    state = json.loads(seal["state"])
    number, previous = state["base"].split(":")
    number, previous = int(number), bytes.fromhex(previous)
    requests, events = {}, {}
    for link in rows(log, "SELECT * FROM seal_link ORDER BY number"):
        number += 1
        fields = [link[name] for name in ("kind", "target", "name", "version", "digest")]
        previous = mac(key, "link", previous, number, *fields)
        assert (link["number"], link["mac"]) == (number, previous)
        (events if link["kind"] == "event" else requests).setdefault(link["target"], []).append(link)
    assert state["head"] == f"{number}:{previous.hex()}" and state["adoption"] is None

    stored = rows(log, f"SELECT {'id' if log.is_postgres else 'rowid AS id'}, at, node, kind, detail FROM event")
    digests = {row.pop("id"): sha256(encode(list(row.values()))) for row in stored}
    assert digests == {id: links[-1]["digest"] for id, links in events.items()}

    stored = {row["seq"]: row for row in rows(log, "SELECT * FROM request")}
    assert set(stored) == {seq for seq, links in requests.items() if all(each["kind"] != "deleted" for each in links)}
    for seq, request in stored.items():
        check_request(log, request, requests[seq])
    check_files(log, key)
    return state["head"]


def check_request(log, request, links):
    def of(table, order="request"):
        return rows(log, f"SELECT * FROM {table} WHERE request = {request['seq']} ORDER BY {order}")

    (proof,) = of("request_proof")
    attempts = [as_map("attempt", row) for row in of("attempt", "number")]
    changes = [json.loads(each["changes"]) if "changes" in each else None for each in attempts]
    for attempt, names in zip(attempts, changes, strict=True):
        if names is not None:
            attempt["changes"] = list(dict.fromkeys(re.sub(r"(?s)\..*", ".*", name) for name in names))
    findings = [as_map("finding", row) for row in of("finding", "number")]
    calls = [as_map("tool_call", row) for row in of("tool_call", "number")]
    if added := [link for link in links if link["kind"] == "tool_calls"]:
        assert added[-1]["digest"] == sha256(encode([calls]))
    facts = [as_map("request", request), attempts, findings, proof["sender"], proof["content"]]
    digest = sha256(encode([*facts, calls] if calls and not added else facts))
    assert digest == [link for link in links if link["kind"] == "request"][-1]["digest"]

    sender = [request[name] for name in ("end_user", "client_ip", "conversation_id")]
    sender += [[row["digest"], row["upstream"]] for row in of("provider_id", "digest")]
    if any(link["kind"] == "erased" for link in links):
        assert sender == [None] * 3 and proof["sender_salt"] is None
    else:
        assert proof["sender"] == mac(proof["sender_salt"], *sender)

    body = next((outline(log, row) for row in of("body")), None)
    reply = None
    for row in of("reply"):
        reply = [sha256(row["json"]), row["cache_digest"]] if row["cache_digest"] else sha256(row["json"])
    details = [[row["attempt"], row["text"]] for row in of("error_detail", "attempt")]
    if removals := [link for link in links if link["kind"] in ("erased", "pruned")]:
        assert (body, reply, details, proof["content_salt"]) == (None, None, [], None)
        assert changes == [attempt.get("changes") for attempt in attempts]
        assert removals[-1]["digest"] == sha256(encode([request["content_missing"]]))
    else:
        assert proof["content_salt"]
        assert proof["content"] == mac(proof["content_salt"], request["content_missing"], body, reply, details, changes)


def outline(log, body):
    digests = {row["id"]: sha256(row["json"]) for row in rows(log, "SELECT * FROM piece")}

    def of_all(ids):
        return sha256(b"".join(digests[id] for id in ids))

    if log.is_postgres:
        pieces = body["pieces"]
        listed = json.loads(body["fields"]) if isinstance(body["fields"], str) else body["fields"]
        fields = {name: pieces[first - 1 : last[0]] if last else pieces[first - 1] for name, first, *last in listed}
        messages = pieces[body["first_message"] - 1 : body["last_message"]]
    else:
        fields, messages = json.loads(body["fields"]), json.loads(body["messages"])
    described = [[name, [of_all(ids)] if isinstance(ids, list) else digests[ids]] for name, ids in fields.items()]
    return [described, of_all(messages), sha256(body["rest"])]


def check_files(log, key):
    events = rows(log, f"SELECT detail FROM event WHERE kind = 'file' ORDER BY {'id' if log.is_postgres else 'rowid'}")
    last = {detail["file"]: detail for detail in (json.loads(event["detail"]) for event in events)}
    files = rows(log, "SELECT * FROM batch_file WHERE is_whole AND purpose <> 'replay'")
    assert {file["id"] for file in files} == {id for id, detail in last.items() if detail["action"] != "delete"}
    for file in files:
        parts = rows(log, f"SELECT * FROM file_line WHERE file = '{file['id']}' ORDER BY number, part")
        lines = [part for part in parts if part["part"] == 0]
        assert (file["key_name"], len(lines)) == (last[file["id"]]["key"], last[file["id"]]["lines"])
        for line in lines:
            digest = line["data"] and sha256(
                b"".join(each["data"] for each in parts if each["number"] == line["number"])
            )
            facts = [line[name] for name in ("file", "number", "custom_id", "end_user", "request_id", "is_masked")]
            assert line["tag"] == mac(key, "line", *facts, digest)
