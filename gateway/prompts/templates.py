"""Chat templates: the built-in ones, and Hugging Face's Jinja files."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.core.errors import Fault, UpstreamError, UserError
from gateway.core.jsonio import Json, loads_or_none
from gateway.prompts.turns import Turn, labelled, split_system, transcript

# These tags mark text for training, and add nothing to a prompt.
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_PLACEHOLDER = "TheAnswerSoFar7f3a9c"


class Template(NamedTuple):
    write: Callable[[list[Turn]], str]  # every turn as a finished one, then the opening of the assistant's
    # What ends the assistant's turn, for models that would otherwise go on to write the user's.
    stops: tuple[str, ...] = ()
    # The opening token that the model's tokenizer adds by itself.
    bos: str = ""

    def render(self, turns: list[Turn]) -> str:
        """The prompt. A last turn from the assistant is left open, for the model to continue."""
        if turns[-1].role != "assistant":
            return self.write(turns)
        earlier, begun = turns[:-1], turns[-1].text
        if not begun:
            return self.write(earlier)
        # The text itself could not be found again: templates trim it, and it may recur in what closes the turn.
        opening, found, _ = self.write([*earlier, Turn("assistant", _PLACEHOLDER)]).rpartition(_PLACEHOLDER)
        if not found:
            opening = self.write(earlier)
        # An answer that a client sends back already has the space that some templates put before it.
        return (opening.removesuffix(" ") if begun.startswith(" ") else opening) + begun


def _llama3(turns: list[Turn]) -> str:
    said = (f"<|start_header_id|>{turn.role}<|end_header_id|>\n\n{turn.text}<|eot_id|>" for turn in turns)
    return f"<|begin_of_text|>{''.join(said)}<|start_header_id|>assistant<|end_header_id|>\n\n"


def _chatml(turns: list[Turn]) -> str:
    return "".join(f"<|im_start|>{turn.role}\n{turn.text}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"


def _llama2(turns: list[Turn]) -> str:
    system, turns = split_system(turns)
    rounds = _rounds(turns, f"<<SYS>>\n{system}\n<</SYS>>\n\n" if system else "")
    return " </s>".join(f"<s>{text}" for text in rounds)


def _mistral(turns: list[Turn]) -> str:
    system, turns = split_system(turns)
    return "<s>" + "</s>".join(_rounds(turns, f"{system}\n\n" if system else ""))


def _rounds(turns: list[Turn], opening: str) -> list[str]:
    """Instructions with their answers, the last unanswered. These models know two roles, which must alternate."""
    rounds: list[tuple[list[str], list[str]]] = [([], [])]
    for turn in turns:
        if turn.role == "assistant":
            rounds[-1][1].append(turn.text)
            continue
        if rounds[-1][1]:
            rounds.append(([], []))
        rounds[-1][0].append(turn.text if turn.role == "user" else labelled(turn))
    if rounds[-1][1]:
        rounds.append(([], []))
    written: list[str] = []
    for asked, answered in rounds:
        instruction = ("" if written else opening) + "\n\n".join(asked)
        written.append(f"[INST] {instruction} [/INST]" + (" " + "\n\n".join(answered) if answered else ""))
    return written


BUILT_IN = {
    "llama2": Template(_llama2, bos="<s>"),
    "llama3": Template(_llama3, ("<|eot_id|>",), "<|begin_of_text|>"),
    "mistral": Template(_mistral, bos="<s>"),
    "chatml": Template(_chatml, ("<|im_end|>",)),
    "plain": Template(transcript, ("\n\nUser:", "\nUser:")),
}


# By name or path. A request finds its template here, since loading the configuration has read every file.
_loaded = dict(BUILT_IN)


def load_template(name: str) -> Template:
    """A built-in template, or a file's as it was when the configuration was last loaded."""
    return _loaded[name]


def reload_template(path: str) -> str | None:
    """Read a file afresh. If it cannot render the simplest conversation, say why, and keep the version in use."""
    try:
        template = compile_template(*_read(Path(path)))
        prompt = template.render([Turn("user", "Hello")])
    except OSError as error:
        return f"cannot be used: {error.strerror}"
    except UserError as error:
        return f"cannot be used: {error}"
    except UpstreamError as error:
        return f"cannot be used: {error.detail}"
    if "Hello" not in prompt:
        return "cannot be used: it leaves out the `content` of `messages`"
    _loaded[path] = template
    return None


class _Refusal(Exception):
    """A template's own objection to a conversation."""


def compile_template(source: str, settings: Json) -> Template:
    """A Jinja template, with the settings of a tokenizer_config.json. Raises `UserError`."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    environment.filters["tojson"] = _to_json
    try:
        tree = environment.parse(_GENERATION_TAG.sub(r"{#\1 \2#}", source))
        compiled = environment.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"line {error.lineno} of the template: {error.message}") from None
    tokens = {"bos_token": ""} | _special_tokens(settings)
    if "eos_token" not in tokens and "eos_token" in jinja2.meta.find_undeclared_variables(tree):
        raise UserError("it uses `eos_token`: `set` that in the template, or give it in a tokenizer_config.json")
    stops = (tokens["eos_token"],) if tokens.get("eos_token") else ()
    bos = "" if settings.get("add_bos_token") is False else tokens["bos_token"]
    return Template(partial(_render, partial(compiled.render, **tokens)), stops, bos)


def _read(path: Path) -> tuple[str, Json]:
    """The template's source and the tokenizer's settings. A model's folder may hold them in one file or in two."""
    if path.suffix.lower() != ".json":
        beside = path.with_name("tokenizer_config.json")
        return _text(path), _settings(beside) if beside.is_file() else {}
    settings = _settings(path)
    source = settings.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    if source is None and (beside := path.with_name("chat_template.jinja")).is_file():
        source = _text(beside)
    if not isinstance(source, str):
        raise UserError(f"{path.name} has no `chat_template`")
    return source, settings


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path.name} is not UTF-8 text") from None


def _settings(path: Path) -> Json:
    settings = loads_or_none(_text(path))
    if not isinstance(settings, dict):
        raise UserError(f"{path.name} is not a JSON object")
    return settings


def _special_tokens(settings: Json) -> dict[str, str]:
    given = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: text for name, text in given.items() if name.endswith("_token") and isinstance(text, str)}


def _render(render: Callable[..., str], turns: list[Turn]) -> str:
    messages = [{"role": turn.role, "content": turn.text} for turn in turns]
    try:
        return render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
    except _Refusal as refusal:
        message = "has a `template` that refuses these messages"
        raise UpstreamError(Fault.BAD_REQUEST, message, str(refusal)[:500], status=400, param="messages") from None
    except Exception as error:  # a template is a program, and can fail in any way
        detail = f"{type(error).__name__}: {error}"[:500]
        raise UpstreamError(Fault.UNSUPPORTED, "has a `template` that failed on these messages", detail) from None


def _refuse(reason: str) -> None:
    raise _Refusal(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """As models saw it in training: Jinja's own filter escapes HTML, and jsonio writes no spaces."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
