import codecs

import pytest

from gateway.config.load import ConfigError, load_audit
from gateway.config.schema import key_digest
from gateway.server.configuration import load_config

MINIMAL = "upstreams:\n  - name: gpu\n    type: llamacpp\n    url: http://127.0.0.1:8080\n"
FULLER = MINIMAL + "    deny: ['*-70b']\n    models:\n      café: llama\nkeys:\n  - name: team\n    key: secret\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)[0]

    return load


@pytest.fixture
def problems(load):
    def problems(content):
        with pytest.raises(ConfigError) as caught:
            load(content)
        return sorted(caught.value.problems)

    return problems


def test_defaults(load, tmp_path):
    config = load(MINIMAL)
    assert config.address == ("127.0.0.1", 4000)
    assert config.audit.database == tmp_path / "gateway.db"
    assert (config.limits.max_body_mb, config.timeouts.first_token, config.routing.retries) == (32, 300, 1)
    assert config.keys is None


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FULLER.encode(),
        FULLER.replace("\n", "\r\n").encode(),
        FULLER.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + FULLER.encode("utf-16-be"),
        FULLER.encode("utf-16-le"),
        FULLER.encode("utf-32"),
        f"---\n{FULLER}\n\n# the end".encode(),
        FULLER.replace("['*-70b']", "'*-70b'").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be", "utf-16 without bom", "utf-32", "decorated", "string for a list"],
)
def test_files_as_people_save_them(load, saved):
    config = load(saved)
    assert config == load(FULLER)
    assert config.upstreams[0].deny == ("*-70b",)
    assert config.upstreams[0].models["café"].name == "llama"


def test_text_stays_as_typed(load):
    config = load(MINIMAL + "    models: {3.10: 1.50, no: }\nkeys: [{name: on, key: 0123}]\n")
    assert {name: model.name for name, model in config.upstreams[0].models.items()} == {"3.10": "1.50", "no": "no"}
    assert (config.keys[0].name, config.keys[0].digests) == ("on", [key_digest("0123")])


def test_environment_variables(load, monkeypatch):
    monkeypatch.setenv("TOKEN", "a: b #c")
    monkeypatch.setenv("EMPTY", "")
    upstream = load(
        MINIMAL + "    api_key: ${TOKEN}\n    max_concurrency: ${EMPTY:-3}\n    models:\n      chat:\n"
        "        defaults:\n          temperature: ${UNSET_HERE:-0.2}\n          min_p: 1e-3\n"
        "          user: '$${TOKEN}'\n          stop: ['1']\n"
    ).upstreams[0]
    assert (upstream.api_key, upstream.max_concurrency) == ("a: b #c", 3)
    assert upstream.models["chat"].defaults == {"temperature": 0.2, "min_p": 0.001, "user": "${TOKEN}", "stop": ["1"]}


def test_anchors_and_merges(load):
    config = load("upstreams:\n- &box {name: a, type: llamacpp, url: 'http://a', weight: 2}\n- {<<: *box, name: b}\n")
    assert [(upstream.name, upstream.weight) for upstream in config.upstreams] == [("a", 2), ("b", 2)]


def test_all_problems_are_reported_together_with_their_lines(problems):
    found = problems(
        "lisen: x\n"
        "timeouts: {idle: -1}\n"
        "upstreams:\n"
        "  - name: gpu\n"
        "    type: lamacpp\n"
        "    url: localhost:8080\n"
        "    api_key: ${UNSET_HERE}\n"
        "    weight: 1\n"
        "    weight: 2\n"
        "    timeouts: {conect: 1}\n"
    )
    assert found == [
        (1, "lisen: is not a setting; did you mean 'listen'?"),
        (2, "timeouts.idle: must be a number above 0"),
        (5, "upstreams[0].type: is not a type of upstream; did you mean 'llamacpp'?"),
        (6, "upstreams[0].url: must be an http:// or https:// address"),
        (7, "upstreams[0].api_key: the environment variable UNSET_HERE is not set"),
        (9, "upstreams[0].weight: is given twice"),
        (10, "upstreams[0].timeouts.conect: is not a setting; did you mean 'connect'?"),
    ]


@pytest.mark.parametrize(
    ("addition", "line", "words"),
    [
        ("\tallow: [a]\n", 5, "tab"),
        ("    allow: [*-70b]\n", 5, "needs quotes"),
        ("```\n", 5, "code fence"),
        ("node:\xa0a\nlisten: 1\n", 5, "no-break space"),
        ("    allow: []\n", 5, "all or none"),
        ("keys: []\n", 5, "all or none"),
        ("keys:\n", 5, "all or none"),
        ("keys:\n  - name: a\n", 6, "needs `key`"),
        ("keys:\n  - name: a\n    key: ${UNSET_HERE}\n", 7, "UNSET_HERE is not set"),
        ("keys:\n  - name: a\n    key: ${UNSET_HERE:-}\n", 7, "not empty"),
        ("keys:\n  - {name: a, key: s}\n  - {name: b, key: s}\n", 7, "same secret as 'a'"),
        ("keys:\n  - {name: a, key_sha256: abc}\n", 6, "64 hexadecimal"),
        ("keys:\n  - {name: a, key: s, upstreams: gpus}\n", 6, "did you mean 'gpu'"),
        ("keys:\n  - {name: a, key: s, roles: root}\n", 6, "one of metrics, viewer, auditor"),
        ("keys:\n  - {name: a, key: s, user_header: Authorization}\n", 6, "no credential"),
        ("listen: 0.0.0.0:4000\n", 5, "allow_anonymous"),
        ("listen: 0.0.0.0:4000\nkeys:\n  - {name: a, key: '${UNSET_HERE}'}\n", 7, "UNSET_HERE is not set"),
        ("listen: nowhere\n", 5, "HOST:PORT"),
        ("trusted_proxies: 127.0.0.1\n", 5, "allow_anonymous"),
        ("cors_origins: chat.example\n", 5, "must be an origin"),
        ("audit: {bodies: maybe}\n", 5, "true or false"),
        ("    models: {chat: {template: lama3}}\n", 5, "llama3"),
        ("    models: {chat: {defaults: {temperature: hot}}}\n", 5, "'temperature' must be a number"),
        ("    models: {chat: {overrides: {model: other}}}\n", 5, "cannot be set here"),
        ("    models: {chat: {initial_messages: {content: hi}}}\n", 5, "role' is required"),
        ("  - {name: gpu, type: openai, url: 'http://b'}\n", 5, "used twice"),
        ("  - {name: b, type: azure}\n", 5, "needs `url`"),
        ("  - {name: b, type: openai, url: 'http://me:secret@b'}\n", 5, "password"),
    ],
)
def test_one_mistake_gives_one_message(problems, addition, line, words):
    [(found_line, message)] = problems(MINIMAL + addition)
    assert found_line == line
    assert words in message


@pytest.mark.parametrize(
    "content", ["", "just words", "- a", "upstreams: &a [*a]", b"\xff\xfe\xfd", "a: \x07", "\xe9".encode("cp1252")]
)
def test_files_that_are_no_configuration(problems, content):
    assert problems(content)[0][0] == 1


def test_messages_never_quote_a_secret(load):
    for mistake in ("    api_key: 'sk-hidden\n", "    weight: sk-hidden\n", "    api_key: [sk-hidden]\n"):
        with pytest.raises(ConfigError) as caught:
            load(MINIMAL + mistake)
        assert "sk-hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "is_private"),
    [
        ("type: llamacpp, url: 'http://localhost:1'", True),
        ("type: tgi, url: 'http://[::1]:1'", True),
        ("type: llamacpp, url: 'http://gpu.example'", False),
        ("type: openai, url: 'http://127.0.0.1:1'", False),
        ("type: openai, url: 'http://gpu.example', private: true", True),
    ],
)
def test_private_by_default(load, settings, is_private):
    assert load(f"upstreams: [{{name: a, {settings}}}]").upstreams[0].private is is_private


def test_the_audit_section_needs_no_secrets(tmp_path):
    (tmp_path / "config.yaml").write_text(MINIMAL + "    api_key: ${UNSET_HERE}\naudit: {database: logs/a.db}\n")
    assert load_audit(tmp_path / "config.yaml").database == tmp_path / "logs" / "a.db"


@pytest.mark.parametrize("written", ["${TEAM-KEY}", "${TEAM_KEY:secret}", "${ TEAM_KEY }", "${TEAM_KEY"])
def test_a_mistyped_variable_does_not_become_a_key(problems, load, written):
    [(line, problem)] = problems(f"{MINIMAL}keys:\n  - name: team\n    key: {written}\n")
    assert (line, "${NAME:-default}" in problem, "TEAM" in problem) == (7, True, False)
    assert load(f"{MINIMAL}node: ${written}\n").node == written


@pytest.mark.parametrize("host", ["gpu..lan", ".lan", "a" * 64, "gpu\\\\lan"])
def test_a_host_that_no_resolver_takes(problems, host):
    assert problems(MINIMAL.replace("127.0.0.1", host)) == [
        (4, "upstreams[0].url: must be an http:// or https:// address")
    ]


def test_a_tilde_that_names_no_user_is_part_of_the_path(load, problems, tmp_path):
    assert load(MINIMAL + "audit: {database: ~gateway.db}\n").audit.database == tmp_path / "~gateway.db"
    [(line, problem)] = problems(MINIMAL + "    models: {chat: {template: ~chat.jinja}}\n")
    assert (line, "an existing file" in problem) == (5, True)


@pytest.mark.parametrize(
    "addition, problem",
    [
        ("teams: [{name: a}, {name: a}]", "teams[1].name: is used twice"),
        ("teams: [{name: a, upstreams: gpus}]", "teams[0].upstreams[0]: is not the name of an upstream"),
        ("teams: [{name: a, user_header: Cookie}]", "teams[0].user_header: must name a header"),
        ("teams: [{name: a, roles: admin}]", "teams[0].roles: is not a setting"),
        ("teams: [{name: a, expires: 2027-02-30}]", "teams[0].expires: must be a date or a time"),
        ("keys: [{name: a, key: b, expires: soon}]", "keys[0].expires: must be a date or a time"),
        ("keys: [{name: a, key: b, team: lab}]", "keys[0].team: is not the name of a team; the file has no"),
        ("keys: [{name: a, key: b, team: lap}]\nteams: {name: lab}", "did you mean 'lab'?"),
        ("keys: []\nmanaged_keys: false", "keys: must not be empty"),
    ],
)
def test_teams_and_expiry_are_checked(problems, addition, problem):
    [(line, found)] = problems(MINIMAL + addition)
    assert line == 5 and problem in found


@pytest.mark.parametrize("keys", ["", "keys: []\n", "keys:\n"])
def test_managed_keys_count_as_authentication(load, keys):
    assert load(f"{MINIMAL}{keys}listen: 0.0.0.0:4000\ntrusted_proxies: 10.0.0.1\nmanaged_keys: true").requires_key


@pytest.mark.parametrize("saved", [b"s${X}", b"s${X}\n", codecs.BOM_UTF8 + b"s${X}\r\n", "s${X}\r\n".encode("utf-16")])
def test_a_value_comes_from_a_file_as_editors_save_it(load, tmp_path, saved):
    (tmp_path / "the secret").write_bytes(saved)
    config = load(MINIMAL + "    api_key: a-${file:the secret}-$${file:b}")
    assert config.upstreams[0].api_key == "a-s${X}-${file:b}"


@pytest.mark.parametrize(
    "name, problem",
    [("gone", "does not exist"), ("blank", "is empty"), ("binary", "is not UTF-8"), (".", "is not a regular file")],
)
def test_a_file_that_gives_no_value_is_named(problems, tmp_path, name, problem):
    (tmp_path / "blank").write_text("\n")
    (tmp_path / "binary").write_bytes(b"abc\xff")
    [(line, found)] = problems(MINIMAL + f"    api_key: ${{file:{name}}}")
    assert line == 5 and f"{tmp_path / name} {problem}" in found


@pytest.mark.parametrize(
    "setting",
    [
        "timeouts: &a {<<: [*a, *a]}",
        "timeouts: &a {<<: [{<<: *a}, {<<: *a}]}",
        "models: {chat: {defaults: {stop: &a [*a, *a]}}}",
        "models: {chat: {defaults: &a {x: {<<: *a}, y: {<<: *a}}}}",
    ],
)
def test_a_value_that_contains_itself_is_refused(problems, setting):
    assert "refers to itself" in str(problems(f"{MINIMAL}    {setting}\n"))


def test_a_source_is_merged_once_however_many_paths_lead_to_it(load):
    merged = "&n0 {connect: 7}"
    for level in range(1, 6):
        others = f", {{<<: *n{level - 1}}}" * 8
        merged = f"&n{level} {{<<: [{merged}{others}, {{connect: 1}}]}}"
    assert load(f"{MINIMAL}timeouts: {merged}\n").timeouts.connect == 7


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("pattern: 'codename('", "guards[1].pattern[0]: is not a valid pattern: missing )"),
        ("pattern: ['a', 'codename(?=b)']", "pattern[1]: is not a valid pattern: invalid perl operator; RE2 has no"),
        ("pattern: '(codename)?'", "matches the empty string"),
        (r"pattern: 'codename|\b'", "matches the empty string"),
        (r'pattern: "\bcodename"', "'single quotes'"),
        (r'pattern: "codename\d"', "'single quotes'"),
        ("detect: [emails]", "must be one of secrets, email, card, iban"),
        ("keys: [teem]", "is not the name of a key; did you mean 'team'?"),
        ("teams: [lab]", "is not the name of a team; the file has no `teams`"),
        ("keys: []", "must not be empty"),
        ("teams:", "must not be empty"),
    ],
)
def test_a_faulty_guard(problems, setting, words):
    start = FULLER + "guards:\n  - {name: one, action: block, detect: card}\n  - name: two\n    action: record\n"
    detect = "" if setting.startswith("detect") else "    detect: card\n"
    [(line, problem)] = problems(f"{start}    {setting}\n{detect}")
    assert line == start.count("\n") + 1 and words in problem and "codename" not in problem


def test_guards_need_a_name_of_their_own_and_something_to_detect(problems, load):
    guards = "guards:\n  - {name: one, action: block, detect: card, keys: later}\n"
    assert load(f"{MINIMAL}managed_keys: true\n{guards}").guards[0].keys == ("later",)
    assert problems(f"{MINIMAL}managed_keys: true\n{guards}  - {{name: one, action: block}}\n") == [
        (8, "guards[1].name: is used twice"),
        (8, "guards[1]: needs `detect` or `pattern`"),
    ]


@pytest.mark.parametrize(
    "typed",
    [
        "gpt-4o, o3",
        "gpt-4o o3",
        "gpt-4o;o3",
        "[gpt-4o o3]",
        "'[o3]'",
        "\u201co3\u201d",
        "\n      -o3",
        "|\n      a\n      b",
    ],
)
@pytest.mark.parametrize("section", ["", "keys:\n  - name: app\n    key: secret\n", "teams:\n  - name: lab\n"])
def test_a_list_typed_as_one_name_is_refused(problems, section, typed):
    ((_, problem),) = problems(f"{MINIMAL}{section}    deny: {typed}\n")
    assert "deny[0]: is read as one name" in problem and "[first, second]" in problem


def test_a_name_with_a_space_is_taken_where_the_file_has_that_model(load):
    config = load(f"{MINIMAL}    models: {{My Model: a}}\n    deny: [My Model, 'Your?Model', 'claude[1m]']\n")
    assert config.upstreams[0].deny == ("My Model", "Your?Model", "claude[1m]")


@pytest.mark.parametrize(
    "rule", ["private_only:", "budget:", "budget: {}", "budget: {month: }", "deny:", "team:", "per_user: {budget: }"]
)
def test_a_blank_rule_is_refused(problems, rule):
    ((line, problem),) = problems(f"{MINIMAL}keys:\n  - name: app\n    key: secret\n    {rule}\n")
    assert line == 8 and "is blank" in problem


def test_a_guards_managed_keys_and_a_price_cannot_silently_be_none(load, problems):
    guard = MINIMAL + "managed_keys: true\nguards:\n  - name: g\n    action: block\n    detect: secrets\n    keys: "
    assert "looks like a list" in problems(f"{guard}app, web\n")[0][1]
    assert load(f"{guard}build server\n").guards[0].keys == ("build server",)
    priced = "upstreams: [{name: a, type: openai, url: 'http://a', models: {chat: {price: {input: 1, output: }}}}]"
    assert "price.output: is blank" in problems(priced)[0][1]


def test_null_says_that_there_is_no_rule(load, problems):
    assert load(f"{MINIMAL}keys:\n  - {{name: app, key: secret, budget: null}}\ntimeouts:\n").keys[0].budget is None
    assert "audit.keep_days: is blank" in problems(f"{MINIMAL}audit:\n  keep_days:\n")[0][1]
