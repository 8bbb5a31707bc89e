"""Each provider of OpenAI's format, as one row. A row spares a request the refusal that would teach the same."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gateway.config.schema import Upstream
from gateway.core.call import text_of
from gateway.core.fields import without
from gateway.core.jsonio import Json
from gateway.upstreams.provider_defaults import ProviderDefaults
from gateway.upstreams.providers.changes import AudioFormats, Change, DisablePlugin, Drop, Rename, RequireFormat
from gateway.upstreams.providers.message_changes import (
    AssistantFields,
    CallIds,
    DeveloperAsSystem,
    FinalAssistantAsUser,
    Reasoning,
    Signatures,
    StrictOrder,
    ToolNames,
)

_FLAGS = ("continue_final_message", "add_generation_prompt")


class Prefill(NamedTuple):
    """A way to ask for a final assistant message to be continued. Without any field, it is continued unasked."""

    flags: tuple[tuple[str, bool], ...] = ()  # of the request
    marks_message: bool = False  # with `prefix: true`
    echoes: bool = False  # its answer starts with the message
    may_be_ignored: bool = False  # by some of the servers behind it, which then answer from the start
    path: str = ""  # where it serves such requests, in place of /v1

    def ask(self, body: Json) -> None:
        """Ask in this way, and in no other that the client used."""
        remove_flags(body)
        body.update(self.flags)
        last = body["messages"][-1]
        if type(last.get("content")) is list and all(part["type"] == "text" for part in last["content"]):
            last = last | {"content": text_of(last)}
        body["messages"] = [*body["messages"][:-1], last | {"prefix": True} if self.marks_message else last]


UNASKED = Prefill()
BY_PREFIX_WITH_ECHO = Prefill(marks_message=True, echoes=True)


def remove_flags(body: Json) -> list[str]:
    """Take out the clients' ways of asking, and name those that were there."""
    names = [name for name in _FLAGS if body.pop(name, None) is not None]
    *earlier, last = body["messages"]
    if "prefix" in last:
        body["messages"] = [*earlier, without(last, "prefix")]
        names.append("messages.prefix")
    return names


class Provider(NamedTuple):
    defaults: ProviderDefaults = ProviderDefaults()
    changes: tuple[Change, ...] = ()  # to every chat, in this order
    prefill: Prefill | None = None  # None where it is not known to continue a message
    never_prefills: tuple[str, ...] = ()  # how the names start of the models that are known not to
    other_changes: Mapping[str, tuple[Change, ...]] = {}  # to other kinds of call
    reads_signatures: bool = False
    reads_reasoning_details: bool = False
    overflows_silently: bool = False  # it may answer an overflow with an empty reply
    lists_models: bool = True  # whether its list has every name that it serves
    reports_costs: bool = False  # in each reply's usage
    listed_prefix: str = ""  # what its list puts before each name
    loaded_models_path: str | None = None  # from the root: a list of loaded models, with their context lengths


# The type of any server of this format. It is its namesake's row only at that provider's address.
GENERIC_TYPE = "openai"
UNKNOWN = Provider(reads_signatures=True, reads_reasoning_details=True)

_EVERY_MODEL = ("",)
_MAX_TOKENS = Rename("max_completion_tokens", "max_tokens")
_SHORT_NAMES = ToolNames(re.compile("[a-zA-Z0-9_-]{1,64}"))
_AS_OPENAI = (
    Rename("max_tokens", "max_completion_tokens"),
    Reasoning(None),
    CallIds(re.compile(".{1,40}")),
    ToolNames(re.compile("[a-zA-Z0-9_-]{1,128}")),  # its documentation says 64, which a refusal would teach
)
_CONTINUE = ("continue_final_message", True)

PROVIDERS = {
    "azure": Provider(
        ProviderDefaults(None, "AZURE_OPENAI_API_KEY", r"[\w-]+\.(openai|services\.ai|cognitiveservices)\.azure\.com"),
        _AS_OPENAI,
        never_prefills=_EVERY_MODEL,
        lists_models=False,  # requests name deployments
    ),
    "bedrock": Provider(
        ProviderDefaults(
            None,
            "AWS_BEARER_TOKEN_BEDROCK",
            r"bedrock-runtime\.[a-z]{2}(-[a-z]+)+-\d\.amazonaws\.com|bedrock-mantle\.[a-z]{2}(-[a-z]+)+-\d\.api\.aws",
        ),
        (_SHORT_NAMES,),
        lists_models=False,
    ),
    "deepseek": Provider(
        ProviderDefaults("https://api.deepseek.com", "DEEPSEEK_API_KEY"),
        (_MAX_TOKENS, DeveloperAsSystem(), Reasoning("reasoning_content", is_required_with_tools=True), _SHORT_NAMES),
        Prefill(marks_message=True, path="/beta"),
    ),
    "gemini": Provider(
        ProviderDefaults("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
        (
            Signatures(are_required=True),
            Rename("max_tokens", "max_completion_tokens", only_beside_new=True),
            Drop("store"),
            AssistantFields(("role", "content", "name", "tool_calls", "extra_content")),
            ToolNames(re.compile("[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}")),
        ),
        reads_signatures=True,
        listed_prefix="models/",
    ),
    "groq": Provider(
        ProviderDefaults("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
        (
            Reasoning("reasoning"),
            AssistantFields(("role", "content", "name", "reasoning", "tool_calls", "function_call")),
            _SHORT_NAMES,
        ),
        UNASKED,
    ),
    "lmstudio": Provider(
        ProviderDefaults("http://localhost:1234/v1", "LM_API_TOKEN"),
        (_MAX_TOKENS,),
        overflows_silently=True,
        loaded_models_path="/api/v1/models",
    ),
    "mistral": Provider(
        ProviderDefaults("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
        (
            _MAX_TOKENS,
            Rename("seed", "random_seed"),
            Drop("store"),
            CallIds(re.compile("[a-zA-Z0-9]{9}")),
            DeveloperAsSystem(),
            Reasoning("content"),
            AssistantFields(("role", "content", "tool_calls", "prefix")),
            StrictOrder(),
            _SHORT_NAMES,
        ),
        BY_PREFIX_WITH_ECHO,
        other_changes={
            "embedding": (Rename("dimensions", "output_dimension"),),
            "speech": (
                AudioFormats(("mp3", "opus", "flac", "wav")),  # its pcm has floats, which would play as noise
                Rename("voice", "voice_id"),
                *map(Drop, ("instructions", "speed", "stream_format")),
            ),
        },
    ),
    "openai": Provider(ProviderDefaults("https://api.openai.com/v1", "OPENAI_API_KEY"), _AS_OPENAI),
    "openrouter": Provider(
        ProviderDefaults("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        # For a small context it would cut the middle out of a long prompt, without a word.
        (Reasoning("reasoning"), DisablePlugin("context-compression", older_field="transforms"), RequireFormat()),
        Prefill(may_be_ignored=True),
        never_prefills=("openai/",),
        reads_reasoning_details=True,
        reports_costs=True,
    ),
    "sglang": Provider(ProviderDefaults("http://localhost:30000/v1"), (FinalAssistantAsUser(),), Prefill((_CONTINUE,))),
    "vllm": Provider(
        ProviderDefaults("http://localhost:8000/v1", "VLLM_API_KEY"),
        prefill=Prefill((_CONTINUE, ("add_generation_prompt", False))),
    ),
    "xai": Provider(
        ProviderDefaults("https://api.x.ai/v1", "XAI_API_KEY"),
        (_MAX_TOKENS, Reasoning("reasoning_content"), _SHORT_NAMES),
        reports_costs=True,
    ),
}


def provider_of(type_name: str, url: str | None) -> Provider:
    provider = PROVIDERS.get(type_name, UNKNOWN)
    return UNKNOWN if type_name == GENERIC_TYPE and url not in (None, provider.defaults.url) else provider


def is_unknown_server(config: Upstream) -> bool:
    return config.type == GENERIC_TYPE and provider_of(config.type, config.url) is UNKNOWN


def reports_costs(type_name: str) -> bool:
    return PROVIDERS.get(type_name, UNKNOWN).reports_costs
