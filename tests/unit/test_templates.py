import json
import re
from pathlib import Path

import pytest

from gateway.config.load import ConfigError
from gateway.config.schema import BUILT_IN_TEMPLATES
from gateway.core.errors import Fault, UpstreamError
from gateway.prompts.templates import BUILT_IN, load_template
from gateway.prompts.turns import Turn, turns_of
from gateway.server.configuration import parse_config

CHAT = [Turn("system", "Be brief."), Turn("user", "Hi"), Turn("assistant", "Hello"), Turn("user", "Bye")]
LOOP = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
RENDERED = {
    "llama2": "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s><s>[INST] Bye [/INST]",
    "llama3": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nHello<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nBye<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "mistral": "<s>[INST] Be brief.\n\nHi [/INST] Hello</s>[INST] Bye [/INST]",
    "chatml": "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    "<|im_start|>assistant\nHello<|im_end|>\n<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n",
    "plain": "System: Be brief.\n\nUser: Hi\n\nAssistant: Hello\n\nUser: Bye\n\nAssistant:",
}


@pytest.mark.parametrize("name", BUILT_IN_TEMPLATES)
def test_built_in_templates(name):
    assert load_template(name).render(CHAT) == RENDERED[name]


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("roles", ["s", "a", "ssuu", "auaa", "usau", "unua"])
def test_every_turn_survives_in_order_whatever_the_roles(name, roles):
    names = {"s": "system", "u": "user", "a": "assistant", "n": "narrator"}
    turns = [Turn(names[role], f"{{text}} {place}") for place, role in enumerate(roles)]
    prompt = BUILT_IN[name].render(turns)
    places = [prompt.index(turn.text) for turn in turns]
    assert places == sorted(places)


def test_tool_calls_and_results_become_text():
    calls = [{"id": city, "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'}} for city in "AB"]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "user", "content": "Weather?", "name": "someone"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "A", "content": "rain"},
        {"role": "tool", "tool_call_id": "B", "content": "sun"},
        {"role": "assistant", "function_call": {"name": "old", "arguments": {"x": 1}}, "refusal": "No"},
    ]
    dropped = []
    assert turns_of(messages, dropped) == [
        Turn("system", "one\ntwo"),
        Turn("user", "Weather?"),
        Turn("assistant", '[Call to weather]\n{"city":"A"}\n[Call to weather]\n{"city":"B"}'),
        Turn("user", "[Result of weather]\nrain\n[Result of weather]\nsun"),
        Turn("assistant", 'No\n[Call to old]\n{"x":1}'),
    ]
    assert dropped == ["messages.name"]


def test_a_part_that_cannot_be_text_is_refused():
    with pytest.raises(UpstreamError, match="video_url") as caught:
        turns_of([{"role": "user", "content": [{"type": "video_url"}]}], [])
    assert caught.value.fault is Fault.UNSUPPORTED


def load_config_with(path):
    upstream = {"name": "a", "type": "tgi", "url": "http://127.0.0.1:1", "models": {"m": {"template": path.name}}}
    parse_config(json.dumps({"upstreams": [upstream]}).encode(), "config.yaml", path.parent)


def test_a_loaded_template_outlasts_a_broken_edit_and_the_loss_of_its_file(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(LOOP)
    load_config_with(path)
    path.write_text("{{ prompt }}")
    with pytest.raises(ConfigError, match="leaves out"):
        load_config_with(path)
    path.unlink()
    assert load_template(str(path)).render([Turn("user", "Hi")]) == "[user]Hi"


def template_in(path):
    load_config_with(Path(path))
    return load_template(path)


def test_a_jinja_file_keeps_users_text_as_text_and_is_reread_with_the_configuration(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(LOOP + "{% if add_generation_prompt %}[assistant]{% endif %}")
    turns = [Turn("user", "{{ 7 * 7 }} <b>")]
    assert template_in(str(path)).render(turns) == "[user]{{ 7 * 7 }} <b>[assistant]"
    path.write_text("{% generation %}{{ messages | tojson }}{% endgeneration %}")
    load_config_with(path)
    assert template_in(str(path)).render(turns) == '[{"role": "user", "content": "{{ 7 * 7 }} <b>"}]'


@pytest.mark.parametrize("form", ["string", "list", "beside", "named by the jinja file"])
def test_a_tokenizer_config_gives_the_template_and_its_tokens(tmp_path, form):
    source = "{{ bos_token }}" + LOOP + "{{ eos_token }}"
    settings = {"bos_token": {"content": "<b>"}, "eos_token": "<e>"}
    if form == "string":
        settings["chat_template"] = source
    elif form == "list":
        settings["chat_template"] = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": source}]
    else:
        (tmp_path / "chat_template.jinja").write_text(source)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    template = template_in(str(tmp_path / ("chat_template.jinja" if "jinja" in form else "tokenizer_config.json")))
    assert (template.render([Turn("user", "Hi")]), template.bos, template.stops) == ("<b>[user]Hi<e>", "<b>", ("<e>",))


def test_a_templates_objection_is_the_clients_fault(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text("{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + LOOP)
    with pytest.raises(UpstreamError, match="No system role") as caught:
        template_in(str(path)).render(CHAT)
    assert caught.value.fault is Fault.BAD_REQUEST


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jinja", b"ok\n{% for %}", "line 2 of the template"),
        ("a.jinja", b"{{ messages | nonsense }}", "No filter named"),
        ("a.jinja", b"{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("a.jinja", b"{% include 'other' %}", "no loader"),
        ("a.jinja", b"{{ prompt }}", "leaves out"),
        ("a.jinja", LOOP.encode() + b"{{ eos_token }}", "eos_token"),
        ("a.jinja", b"\xff\xfe", "not UTF-8"),
        ("tokenizer_config.json", b"{", "not a JSON object"),
        ("tokenizer_config.json", b"{}", "has no `chat_template`"),
    ],
)
def test_a_broken_file_is_a_configuration_error(tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    config = f"upstreams:\n- name: a\n  type: tgi\n  url: http://127.0.0.1:1\n  models:\n    m: {{template: {name}}}\n"
    with pytest.raises(ConfigError, match=f"line 6: .*{problem}"):
        parse_config(config.encode(), "config.yaml", tmp_path)


def test_the_manuals_examples_work(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/reference/upstreams.md").read_text()
    monkeypatch.setenv("REPLICATE_API_TOKEN", "token")
    examples = re.findall("```yaml\n(.*?)```", manual, re.DOTALL)
    types = [parse_config(example.encode(), "manual", tmp_path).upstreams[0].type for example in examples]
    assert types == ["ollama", "replicate", "tgi"]
    (tmp_path / "a.jinja").write_text(re.findall("```jinja\n(.*?)```", manual, re.DOTALL)[0])
    assert template_in(str(tmp_path / "a.jinja")).render(CHAT[1:2]) == "<|user|>\nHi</s>\n<|assistant|>"


def test_what_a_message_loses_as_text_is_named():
    dropped = []
    message = {"role": "assistant", "content": "Hi", "reasoning_content": "hm", "audio": {"id": "a"}, "annotations": []}
    assert turns_of([message, message], dropped) == [Turn("assistant", "Hi")] * 2
    assert dropped == ["messages.reasoning_content", "messages.audio"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_final_assistant_message_is_continued(name):
    template, gap = BUILT_IN[name], "" if RENDERED[name].endswith("\n") else " "
    assert template.render([*CHAT, Turn("assistant", "Bye, ")]) == f"{RENDERED[name]}{gap}Bye, "
    assert template.render([*CHAT, Turn("assistant", " So")]) == f"{RENDERED[name]} So"
    assert template.render([*CHAT, Turn("assistant", "")]) == RENDERED[name]


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        (
            "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}<e>{% endfor %}[think]",
            "[user] e<e>[assistant] e\n",
        ),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}>", "e>e\n"),
    ],
)
def test_a_jinja_file_continues_it_as_it_was_written(tmp_path, source, prompt):
    (tmp_path / "a.jinja").write_text(source)
    assert template_in(str(tmp_path / "a.jinja")).render([Turn("user", "e"), Turn("assistant", "e\n")]) == prompt
