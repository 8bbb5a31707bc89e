"""What the guards find, and where they look."""

import asyncio
import base64
import json
import threading
from dataclasses import dataclass
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace

from gateway.audit.recorder import Recorder
from gateway.config.schema import Guard, Key
from gateway.core.call import Call, Original
from gateway.core.errors import ApiError
from gateway.core.jsonio import verbatim
from gateway.dialects import dialect_at
from gateway.guards import scanner
from gateway.guards.fields import Fragment
from gateway.guards.inspector import MAX_POSITIONS, Inspector
from gateway.guards.texts import LONGEST_MATCH, MAX_ESCAPE_LEVELS, WINDOW, windows_of
from tests.support.guard_samples import AWS_KEY, CARD, EMAIL, FILLER, IBAN

ALL = Guard(name="all", action="record", detect=("secrets", "email", "card", "iban"), pattern=(r"\bPROJ-\d{4}",))
SCANNER = scanner.Scanner([ALL])
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
KEY_HEADER = "-----BEGIN RSA " + "PRIVATE KEY-----"


def detectors(value, using=SCANNER):
    return sorted(hit.detector for hit in using.scan(Fragment.of(value)))


def encoded(text, encoding="utf-8"):
    return base64.b64encode(text.encode(encoding)).decode()


def user(content):
    return {"role": "user", "content": content}


async def inspect(inspector, route=CHAT, key=None, headers=None, keeps_content=True, **fields):
    """The call and its findings, after the same steps as in the server."""
    sent = {"model": "chat", "max_tokens": 9} | fields
    dialect, recorder = dialect_at(route)("id"), Recorder(MagicMock(), route, False)
    recorder.note_sender({}, keeps_content)
    recorder.note_body(sent, dialect.repeated_fields)
    call = dialect.parse(sent, list)
    call.original = Original(route, sent, headers or {})
    recorder.note_call(call, sent)
    await inspector.apply(call, key, recorder)
    return call, recorder.record.findings


def test_each_format_is_found():
    prefixes = "sk- sk-proj- sk-ant-api03- sk-or-v1- sk-gw- AIza ghp_ github_pat_ glpat- xoxb-1 sk_live_ hf_ r8_ gsk_"
    samples = {
        "secrets": [
            *(prefix + FILLER for prefix in f"{prefixes} xai- npm_ pypi-AgE hvs. ya29.".split()),
            AWS_KEY,
            f"KEY_{AWS_KEY}",
            f"?id%3D{AWS_KEY}",
            f"\x1b[32m{AWS_KEY}\x1b[0m",
            f"aws_secret_access_key = {FILLER[:40]}",
            f"{KEY_HEADER}\nMIIE",
            f"eyJ{FILLER[:20]}.eyJ{FILLER[:20]}.{FILLER[:20]}",
            f'DB_PASSWORD="{FILLER[:16]}"',
            f"redis://:{FILLER[:9]}@cache:6379",
        ],
        "email": [EMAIL, f"<{EMAIL}>", f"mailto:{EMAIL}.", "a.b+c@mail.example.co.uk", "josé@bücher.example"],
        "card": [
            CARD,
            "2024 " + " ".join(["4111", *["1111"] * 3]) + " 12/28",
            "-".join(["5555", "5555", "5555", "4444"]),
            "\xa0".join(["3782", "822463", "10005"]),
        ],
        "iban": [IBAN, IBAN.lower(), "GB82 " + "WEST 1234 5698 7654 32 BIC", "NO93" + "86011117947"],
        "pattern": ["PROJ-1234"],
    }
    for name, texts in samples.items():
        for text in texts:
            assert detectors(text) == detectors(f"Voilà: {text} (see)") == [name], text


@pytest.mark.parametrize(
    "text",
    [
        f"task-{FILLER} sk-ecdsa-sha2-nistp256-cert-v01 {AWS_KEY}MORE",
        f'if line == "{KEY_HEADER}":',
        "API_KEY=your-api-key-goes-h3re TOKEN = token_from_environment postgres://app:password@db",
        "git@github.com:a/b icon@2x.png getty@tty1.service a@b.dot(c) pkg@1.2.3",
        json.dumps("pass\n@pytest.fixture\n+@app.route"),
        f"{CARD[:-1]}2 0.{CARD} {CARD}00 x{CARD} 1700000000000004",
        "4584 4615 4646 4677 4708 4740 4771 4803 4835 4867",
        f"{IBAN[:-1]}1 {IBAN}0 MT7663 temperature from the correct offset",
        "PROJ-123 XPROJ-1234",
    ],
)
def test_near_matches_are_not(text):
    assert detectors(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "token = base64url_decode(segment)",
        "api_key = settings.openai_api_key_2024v1",
        "secret = sha256sum_of_the_file",
        f'"next_page_token": "{FILLER[:40]}"',
        "password = getpass.getpass()",
        "password = credentials",
        "connect(user=name, password=entered_value)",
        "password: Optional[str] = None",
        "password: HiddenText | None",
        "private_key: Ed25519X448PrivateKey,",
        'print("Password: " + typed + "!")',
        '"password": "Must have eight letters"',
        "Password: authentication failed for this user",
        "DB_PASSWORD=${FROM_THE_VAULT}",
        'password = "[redacted:pattern]"',
        {"required": ["login_identifier", "password"], "about": "the password", "additionalProperties": False},
        {"password": {"description": "Anything", "type": "string"}},
    ],
)
def test_names_without_a_secret_are_not(text):
    assert detectors(text) == []


def masked(value, guard=ALL):
    return Inspector((guard,)).masker_for(None, None).mask(value)


@pytest.mark.parametrize(
    ("written", "secret"),
    [
        *(
            ("Use {}.", secret)
            for secret in (
                f"sk-ant-api03-{FILLER}-x_AA",
                f"AQ.Ab8RN6{FILLER[:44]}",
                f"bedrock-api-key-YmVkcm9jay5hbWF6b25hd3MuY29t{FILLER}+/x==",
                f"abc8Q~{FILLER[:20]}.~{FILLER[:12]}",
                f"{FILLER[:52]}JQQJ9{FILLER[:27]}",
                f"glcbt-64_{FILLER[:20]}",
                f"glagent-{FILLER[:50]}",
                f"gloas-{FILLER[:64]}",
                f"dckr_oat_{FILLER[:32]}",
                f"rk_prod_{FILLER[:10]}",
                f"eyJ{FILLER[:20]}.eyJ{FILLER}.{FILLER[:43]}",
                f"{AWS_KEY},{FILLER[:40]}",
                f"{KEY_HEADER}\nProc-Type: 4,ENCRYPTED\n\n{FILLER[:64]}\nab==\n{KEY_HEADER.replace('BEGIN', 'END')}",
                f"{KEY_HEADER}\n  2\t{FILLER[:64]}\n  3\t{FILLER[:64]}",
                f"PuTTY-User-Key-File-3: ssh-rsa\nPrivate-Lines: 2\n{FILLER[:64]}\nab==\nPrivate-MAC: {'0f' * 32}",
            )
        ),
        *(("https://{}", f"hooks.slack.com/{kind}/{FILLER[:50]}") for kind in ("services", "triggers", "workflows")),
        ('api_key = "{}"', FILLER),
        ('{{"apiKey": "{}", "n": 1}}', FILLER[:32]),
        ("AZURE_OPENAI_KEY={}\nNEXT=1", "0f3a" * 8),
        ("aws_secret_access_key = {}", FILLER[:40]),
        ("API_KEY={}", "vKqWzLpXnRtYbGhMdF"),
        ("db:\n  password: {}\n  port: 1", "correct-horse-battery"),
        ("DB_PASSWORD={} ./run", "Tr!cky#Horse"),
        ("connect(password='{}')", "swordfish"),
        ("f(password=password) Passwd={}", "x9k2-Q4z7"),
        *((f"{name}: '{{}}'", FILLER[:20]) for name in ("EncryptionKey", "master_key", "openai-key", "Private_Key")),
        ("password: '{}'", "$9k(Q4z!]x"),
        ('PASSWORD="{}"', "tall green horse staple"),
        ("postgres://app:{}@db/app", FILLER[:9]),
    ],
)
def test_the_whole_secret_is_masked_and_no_more(written, secret):
    text, expected = written.format(secret), written.format("[redacted:secrets]")
    for _ in range(3):
        assert (detectors(text), masked(text), detectors(expected)) == (["secrets"], expected, [])
        text, expected = (json.dumps({"é": f"🙂\n{each}"}) for each in (text, expected))


def test_masking_reaches_what_the_search_does():
    note = f"größe\nKEY={AWS_KEY}\n" + "More.\n" * 40
    kept = encoded(note.replace(AWS_KEY, "[redacted:secrets]"))
    for encoding in ("utf-8", "utf-16", "latin-1"):
        assert masked({"file_data": encoded(note, encoding)}) == {"file_data": kept}
        assert masked(f"data:;base64,{encoded(note, encoding)}") == f"data:;base64,{kept}"
    assert masked({AWS_KEY: int(CARD), "seed": int(CARD), "password": "swordfish"}) == {
        "[redacted:secrets]": "[redacted:card]",
        "seed": int(CARD),
        "password": "[redacted:secrets]",
    }
    assert json.loads(masked({"arguments": f'{{"card": {CARD}}}'})["arguments"]) == {"card": "[redacted:card]"}
    assert masked("é\xa0" + "\xa0".join(["3782", "822463", "10005"]) + "!") == "é\xa0[redacted:card]!"
    for start in range(WINDOW - 30, WINDOW + 10, 7):
        assert masked(f"{'.' * start} {AWS_KEY} {'.' * WINDOW}").strip(". ") == "[redacted:secrets]"


@pytest.mark.parametrize("password", ["swordfish", "assistant", 'x9k"Q4z!\\7p'])
def test_a_password_is_masked_where_it_is_repeated_without_its_name(password):
    masker = Inspector((ALL,)).masker_for(None, None)
    masker.mask(f"password = '{password}'")
    answer = masker.mask({"role": "assistant", "content": f"Change {password} now"})
    assert answer == {"role": "assistant", "content": "Change [redacted:secrets] now"}


def test_mask_decides_for_all_that_a_guard_finds():
    text = f"{CARD} {EMAIL} {IBAN} PROJ-1234"
    assert masked(text) == f"[redacted:card] {EMAIL} {IBAN} PROJ-1234"
    assert (
        masked(text, replace(ALL, mask=True)) == "[redacted:card] [redacted:email] [redacted:iban] [redacted:pattern]"
    )
    assert Inspector((replace(ALL, mask=False),)).masker_for(None, None) is None


async def test_a_request_that_ends_before_it_is_masked_keeps_no_body():
    recorder = Recorder(MagicMock(), CHAT, False, lambda record: Inspector((ALL,)).masker_for(None, None))
    recorder.note_sender({}, True)
    recorder.note_body({"model": AWS_KEY, "messages": [user(AWS_KEY)]}, ["messages"])
    recorder.finish(499, ApiError(499, "The client left", outcome="cancelled"))
    assert (recorder.record.body, recorder.record.model) == (None, "[redacted:secrets]")


async def test_a_redacted_credential_is_searched_each_time():
    inspector = Inspector((ALL,))
    for token, count in (("harmless", 0), (AWS_KEY, 1), ("harmless", 0)):
        tools = [{"type": "mcp", "server_label": "a", "authorization": token}]
        assert len((await inspect(inspector, RESPONSES, input="Hi", tools=tools))[1]) == count
        assert len((await inspect(inspector, messages=[user("Hi") | {"tools": tools}]))[1]) == count


@pytest.mark.parametrize("cancellations", [0, 1, 2])
async def test_a_large_reply_is_masked_while_other_requests_go_on(monkeypatch, cancellations):
    inspector, may_go_on = Inspector((ALL,)), threading.Event()
    masker = inspector.masker_for(None, None)
    recorder = Recorder(MagicMock(), CHAT, False, lambda record: masker)
    await recorder.mask_request()
    monkeypatch.setattr(masker, "mask", lambda value, mask=masker.mask: may_go_on.wait(10) and mask(value))
    recorder.note_reply({"text": f"{'Long. ' * 50_000}{AWS_KEY}"})
    masking = asyncio.create_task(recorder.mask_reply())
    _, findings = await inspect(inspector, messages=[user(f"{'Long. ' * 5000}{CARD}")])  # which needs a thread too
    assert findings and not masking.done()
    for _ in range(cancellations):  # as when a client cancels its request, and then leaves
        masking.cancel()
        await asyncio.sleep(0)
    may_go_on.set()
    await asyncio.wait([masking])
    assert masking.cancelled() is bool(cancellations)
    assert recorder.record.reply_masked and recorder.record.reply_json.endswith(b'Long. [redacted:secrets]"}')


def test_escapes_hide_nothing():
    for text in (f"first\n{AWS_KEY}", f"\t{AWS_KEY}", "".join(f"\\u{ord(each):04x}" for each in AWS_KEY)):
        for _ in range(MAX_ESCAPE_LEVELS - 1):
            text = json.dumps({"text": text})
            assert detectors(text) == detectors(f"Cut off: {text[:-1]}") == ["secrets"]
    assert detectors(f"\\u005cn{AWS_KEY} \\ud800 \\u12") == ["secrets"]
    own = scanner.Scanner([Guard(name="own", action="block", pattern=(r"CORP\\nina", "^größe 🙂$"))])
    for text in (r"CORP\nina", "one\ngröße 🙂\ntwo"):
        assert detectors(text, own) == detectors(json.dumps(json.dumps(text)), own) == ["pattern"]


def test_files_are_searched_if_they_are_text():
    text = f"# é\nKEY={AWS_KEY}\n" + "More.\n" * 20
    for value in (
        f"data:text/plain;charset=utf-8;base64,{encoded(text)}",
        f"data:text/csv;base64,{encoded(text, 'latin-1')}",
        f"data:text/plain;base64,{encoded(text, 'utf-16')}",
        f"data:application/octet-stream;base64,{encoded(text).rstrip('=')}",
        f"data:text/plain;base64,{base64.encodebytes(text.encode()).decode()}",
        f"data:image/png;base64,AAAA fails with {AWS_KEY}",
        {"type": "base64", "media_type": "text/plain", "data": encoded(text)},
        {"file_data": encoded(text)},
        {"data": AWS_KEY, "format": "text"},
        text.encode(),
        verbatim(json.dumps(text)),
    ):
        assert detectors(value) == ["secrets"], value
    image = f"iVBORw0KGgoAAAA/{AWS_KEY}/AAA" + "A" * 200
    assert detectors(image) == ["secrets"]
    assert detectors([f"data:image/png;base64,{image}", {"data": image, "format": "wav"}]) == []


def test_any_value_is_walked():
    @dataclass
    class Upload:
        name: str
        data: bytes

    class Opaque:
        def __init__(self):
            self.note = IBAN

    value = {AWS_KEY: [(Upload(f"{EMAIL} call.wav", b"\0\xff"), Opaque(), 0.5, None, int(CARD))]}
    assert detectors(value) == ["card", "email", "iban", "secrets"]
    assert detectors({"env": {"API_KEY": FILLER[:20]}}) == ["secrets"]
    assert detectors(["PROJ-", "1234"]) == []


@pytest.mark.parametrize("filler", [".", "word "])
def test_no_match_is_lost_between_windows(filler):
    long = scanner.Scanner([Guard(name="long", action="block", pattern=("<x+>",))])
    match = f"<{'x' * (LONGEST_MATCH - 2)}>"
    for start in range(WINDOW - LONGEST_MATCH - 1500, WINDOW + 500, 250):
        text = (filler * WINDOW)[:start] + match + filler * 2000
        assert detectors(text, long) == ["pattern"]
    assert max(map(len, windows_of([filler * 10**5] * 3 + ["short"] * 10**5))) <= WINDOW


@pytest.mark.parametrize("keeps_content", [True, False])
async def test_every_part_of_every_dialect(keeps_content):
    hello = [user("Hello")]
    arguments = json.dumps({"text": f"one\n{AWS_KEY}"})
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    document = {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": encoded(AWS_KEY)}}
    unknown = {"type": "new_kind", "text": AWS_KEY}
    cases = [
        (CHAT, {"messages": [*hello, {"role": "assistant", "tool_calls": [call]}]}, 1),
        (CHAT, {"messages": [user("Hi") | {"extra": {AWS_KEY: 1}}]}, 0),
        (CHAT, {"messages": hello, "tools": [{"type": "function", "function": {"name": AWS_KEY}}]}, None),
        (CHAT, {"messages": hello, AWS_KEY: 1}, None),
        (CHAT, {"messages": hello, "stop": [AWS_KEY]}, None),
        (CHAT, {"messages": hello, "seed": int(CARD), "input": [AWS_KEY]}, None),
        ("/v1/completions", {"prompt": ["One", AWS_KEY]}, 1),
        ("/v1/completions", {"prompt": [1, 2], "suffix": AWS_KEY}, None),
        ("/v1/embeddings", {"input": AWS_KEY}, 0),
        ("/goinfer/completion", {"prompt": AWS_KEY, "model": {"name": "chat"}}, 0),
        (MESSAGES, {"messages": hello, "system": AWS_KEY}, 0),
        (MESSAGES, {"messages": [user([document])], "system": "Be brief."}, 1),
        (MESSAGES, {"messages": [user([{"type": "text", "text": "Hi"}, unknown])]}, None),
        (MESSAGES, {"messages": hello, "mcp_servers": [{"authorization_token": AWS_KEY}]}, None),
        (MESSAGES, {"messages": hello, "headers": {"anthropic-beta": AWS_KEY}}, None),
        (f"{MESSAGES}/count_tokens", {"messages": [user(AWS_KEY)]}, 0),
        (RESPONSES, {"input": "Hi", "instructions": AWS_KEY}, 0),
        (RESPONSES, {"input": [user([{"type": "input_file", "file_data": encoded(AWS_KEY)}])]}, 0),
    ]
    inspector = Inspector((ALL,))
    for route, fields, position in cases * 2:  # the second time, from memory
        _, findings = await inspect(inspector, route, keeps_content=keeps_content, **fields)
        assert findings == (("all", "secrets", "record", position),), (route, fields)


async def test_what_only_the_inner_form_has():
    recorder = Recorder(MagicMock(), RESPONSES, False)
    call = Call("chat", {"model": "chat", "messages": [user(AWS_KEY)], "file": (object(), EMAIL)})
    call.original = Original(RESPONSES, {"model": "chat"}, {})
    await Inspector((ALL,)).apply(call, None, recorder)
    assert [finding[1::2] for finding in recorder.record.findings] == [("email", None), ("secrets", 0)]


@pytest.mark.parametrize("keeps_content", [True, False])
@pytest.mark.parametrize("route", [CHAT, MESSAGES])
async def test_a_resent_history_is_not_searched_again(monkeypatch, route, keeps_content):
    searched = []
    monkeypatch.setattr(scanner, "windows_of", lambda value: searched.append(value) or windows_of(value))
    inspector, history = Inspector((ALL,)), [user(AWS_KEY), {"role": "assistant", "content": "Long. " * WINDOW}]
    await inspect(inspector, route, keeps_content=keeps_content, messages=history)
    searched.clear()
    _, findings = await inspect(inspector, route, keeps_content=keeps_content, messages=[*history, user("New")])
    assert (searched, [finding.position for finding in findings]) == ([user("New")], [0])


def test_the_memory_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(scanner, "_GENERATION_SIZE", 10)
    remembering, resent = scanner.Scanner([ALL]), Fragment.of(AWS_KEY)
    others = [Fragment.of(str(number)) for number in range(100)]
    remembering.scan(resent)
    for piece in others:
        remembering.scan(piece)
        assert remembering.recall(resent.digest) == {("all", "secrets")}
    assert [remembering.recall(piece.digest) for piece in others[:80]] == [None] * 80


async def test_a_flood_of_findings_hides_no_guard():
    private = Guard(name="private", action="keep_private", detect=("secrets",))
    stop = Guard(name="stop", action="block", detect=("card",))
    inspector, flood = Inspector((ALL, private, stop)), [user(EMAIL)] * 500
    call, findings = await inspect(inspector, messages=[*flood, user("." * 3 * WINDOW + AWS_KEY)])
    assert (call.kept_private_by, len(findings)) == ("private", MAX_POSITIONS + 2)
    with pytest.raises(ApiError, match=r"'stop' blocked .* `card` .* message 501"):
        await inspect(inspector, messages=[*flood, user(AWS_KEY), user(CARD)])


async def test_a_guard_applies_to_its_keys_and_its_teams():
    inspector = Inspector((Guard(name="g", action="keep_private", detect=("card",), keys=("a",), teams=("hr",)),))
    keys = [Key(name="a"), Key(name="b", team="hr"), Key(name="hr", team="a"), None]
    calls = [(await inspect(inspector, key=key, messages=[user(CARD)]))[0] for key in keys]
    assert [call.kept_private_by for call in calls] == ["g", "g", None, None]
