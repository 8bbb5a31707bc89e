"""The models of the simulated Replicate: the inputs each one takes, and how it fails on others."""

import hashlib
from dataclasses import dataclass
from typing import Any

from testbed.simulators.common import tokenize

LENGTH_INPUTS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
PYTHON_TYPES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,), "array": (list,)}


class PredictionError(Exception):
    """The API accepted the input, but the model fails on it."""


@dataclass
class Model:
    name: str
    inputs: dict[str, dict[str, Any]]
    official: bool = True
    publishes_schema: bool = True
    requires_prompt: bool = True
    unlisted_inputs: tuple[str, ...] = ()
    fails_on_unknown_inputs: bool = False
    default_template: str = "{prompt}"
    context_size: int = 4096
    answers_messages_with_json: bool = False

    @property
    def version(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()

    def version_document(self) -> dict[str, Any]:
        properties = {
            name: {**rules, "title": name.replace("_", " ").title(), "x-order": order}
            for order, (name, rules) in enumerate(self.inputs.items())
        }
        schemas = {
            "Input": {"type": "object", "title": "Input", "properties": properties}
            | ({"required": ["prompt"]} if self.requires_prompt else {}),
            "Output": {"type": "array", "title": "Output", "items": {"type": "string"}, "x-cog-array-type": "iterator"},
        }
        return {
            "id": self.version,
            "created_at": "2024-01-01T00:00:00.000000Z",
            "cog_version": "0.9.0",
            "openapi_schema": {"components": {"schemas": schemas}} if self.publishes_schema else {},
        }

    def document(self) -> dict[str, Any]:
        owner, name = self.name.split("/")
        unset = ("description", "github_url", "paper_url", "license_url", "cover_image_url", "default_example")
        return dict.fromkeys(unset) | {
            "url": f"https://replicate.invalid/{self.name}",
            "owner": owner,
            "name": name,
            "visibility": "public",
            "run_count": 1,
            "latest_version": self.version_document() if self.publishes_schema else None,
        }

    def invalid_fields(self, given: dict[str, Any]) -> list[dict[str, str]]:
        """What the API refuses before it starts a prediction."""
        found = []
        if self.requires_prompt and "prompt" not in given:
            found.append(invalid_field("required", "input", "prompt is required"))
        for name, value in given.items():
            if (rules := self.inputs.get(name)) is None:
                continue
            field = f"input.{name}"
            if type(value) not in PYTHON_TYPES[rules["type"]]:
                found.append(invalid_field("invalid_type", field, f"Invalid type. Expected: {rules['type']}"))
            elif "minimum" in rules and value < rules["minimum"]:
                found.append(invalid_field("number_gte", field, f"Must be greater than or equal to {rules['minimum']}"))
            elif "maximum" in rules and value > rules["maximum"]:
                found.append(invalid_field("number_lte", field, f"Must be less than or equal to {rules['maximum']}"))
        return found

    def understood(self, given: dict[str, Any]) -> dict[str, Any]:
        unknown = given.keys() - self.inputs.keys() - set(self.unlisted_inputs)
        if unknown and self.fails_on_unknown_inputs:
            raise PredictionError(f"predict() got an unexpected keyword argument '{min(unknown)}'")
        return {name: value for name, value in given.items() if name not in unknown}

    def format_prompt(self, given: dict[str, Any]) -> str:
        if given.get("messages"):
            return "\n".join(str(message.get("content")) for message in given["messages"])
        template = given.get("prompt_template") or self.default_template
        if "{prompt}" not in template:
            raise PredictionError("E1003 BadPromptTemplate: the template lacks {prompt}")
        system_prompt = given.get("system_prompt", self.inputs.get("system_prompt", {}).get("default", ""))
        try:
            prompt = template.format(prompt=given.get("prompt", ""), system_prompt=system_prompt)
        except (LookupError, ValueError, AttributeError) as error:
            raise PredictionError(f"E1004 PromptTemplateError: {error!r}") from error
        if len(tokenize(prompt)) > self.context_size:
            raise PredictionError(f"E1002 PromptTooLong: the prompt exceeds {self.context_size} tokens")
        return prompt

    def token_limit(self, given: dict[str, Any]) -> int:
        asked = {given[name] for name in LENGTH_INPUTS if name in given}
        if len(asked) > 1:
            raise PredictionError("E1102 InvalidArgumentMaxTokens: max_tokens and max_new_tokens conflict")
        defaults = (self.inputs[name]["default"] for name in LENGTH_INPUTS if name in self.inputs)
        return asked.pop() if asked else next(defaults, self.context_size)

    def stop_sequences(self, given: dict[str, Any]) -> list[str]:
        return [stop for stop in given.get("stop") or given.get("stop_sequences", "").split(",") if stop]


def invalid_field(kind: str, field: str, description: str) -> dict[str, str]:
    return {"type": kind, "field": field, "description": description}


def _string(**rules: Any) -> dict[str, Any]:
    return {"type": "string", **rules}


def _integer(**rules: Any) -> dict[str, Any]:
    return {"type": "integer", **rules}


def _number(**rules: Any) -> dict[str, Any]:
    return {"type": "number", **rules}


def catalogue() -> dict[str, Model]:
    prompts = {"prompt": _string(), "system_prompt": _string()}
    sampling = {"temperature": _number(), "top_p": _number()}
    penalties = {"presence_penalty": _number(), "frequency_penalty": _number()}
    messages = {"messages": {"type": "array", "items": {"type": "object"}}}
    llama_2 = {
        "prompt": _string(),
        "system_prompt": _string(default="You are a helpful assistant."),
        "max_new_tokens": _integer(default=128, minimum=1.0),
        "min_new_tokens": _integer(default=-1, minimum=-1.0),
        "temperature": _number(default=0.75, minimum=0.01, maximum=5.0),
        "top_p": _number(default=0.9, minimum=0.0, maximum=1.0),
        "top_k": _integer(default=50, minimum=0.0),
        "stop_sequences": _string(),
        "seed": _integer(),
        "debug": {"type": "boolean", "default": False},
        "replicate_weights": _string(),
    }
    llama_3 = {
        "prompt": _string(default=""),
        "min_tokens": _integer(default=0),
        "max_tokens": _integer(default=512),
        "temperature": _number(default=0.6),
        "top_p": _number(default=0.9),
        "top_k": _integer(default=50),
        "presence_penalty": _number(default=1.15),
        "frequency_penalty": _number(default=0.2),
        "prompt_template": _string(default="{prompt}"),
    }
    models = [
        Model(
            "meta/llama-2-70b-chat",
            llama_2,
            unlisted_inputs=("prompt_template",),
            default_template="[INST] <<SYS>>\n{system_prompt}\n<</SYS>>\n\n{prompt} [/INST]",
        ),
        *(
            Model(
                f"meta/meta-llama-3-{size}-instruct",
                dict(llama_3),
                requires_prompt=False,
                unlisted_inputs=("system_prompt", "stop_sequences", "max_new_tokens"),
                # Not the default that its schema lists.
                default_template="<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{system_prompt}"
                "<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n{prompt}"
                "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
            )
            for size in ("8b", "70b")
        ),
        Model(
            "mistralai/mixtral-8x7b-instruct-v0.1",
            {"prompt": _string(), "prompt_template": _string(), "max_new_tokens": _integer(default=512)}
            | sampling
            | penalties,
            default_template="<s>[INST] {prompt} [/INST] ",
        ),
        Model(
            "deepseek-ai/deepseek-r1",
            {"prompt": _string(), "max_tokens": _integer(default=20480)} | sampling | penalties,
        ),
        Model(
            "ibm-granite/granite-3.3-8b-instruct",
            prompts
            | messages
            | sampling
            | {"max_tokens": _integer(default=512), "chat_template": _string(), "stop_sequences": _string()}
            | {"stream": {"type": "boolean"}},
            requires_prompt=False,
            answers_messages_with_json=True,
        ),
        Model(
            "ibm-granite/granite-4.0-h-small",
            prompts
            | messages
            | sampling
            | {"max_completion_tokens": _integer(default=512), "stop": {"type": "array", "items": _string()}},
            requires_prompt=False,
            answers_messages_with_json=True,
        ),
        Model(
            "anthropic/claude-4-sonnet",
            prompts | {"max_tokens": _integer(default=8192, minimum=1024, maximum=64000)},
            fails_on_unknown_inputs=True,
        ),
        Model("anthropic/claude-4.5-haiku", prompts | {"max_tokens": _integer(default=8192, minimum=1, maximum=8192)}),
        Model(
            "openai/gpt-4o-mini",
            prompts
            | messages
            | penalties
            | {"max_completion_tokens": _integer(default=4096), "temperature": _number(minimum=0, maximum=2)},
            requires_prompt=False,
        ),
        Model("acme/no-schema", prompts | sampling | {"max_tokens": _integer(default=512)}, publishes_schema=False),
        Model(
            "acme/community",
            prompts | sampling | {"max_new_tokens": _integer(default=128, minimum=1)},
            official=False,
            fails_on_unknown_inputs=True,
        ),
    ]
    return {model.name: model for model in models}
