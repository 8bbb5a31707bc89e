"""What each provider refuses, and in which words: from the vendors' documentation and from public bug reports."""

import re
from itertools import pairwise

SIGNATURE = "CiQB+/signed/thoughts==" * 8
REASONING_MODEL = "thinker"
PLAIN_MODEL = "plain"  # takes neither reasoning nor tools
HIGHEST_LIMIT = 16384
_SHORT_NAME = "[a-zA-Z0-9_-]{1,64}"


class Refusal(Exception):
    def __init__(self, status, body):
        self.status, self.body = status, body


def nested(status, message, **fields):
    return Refusal(status, {"error": {"message": message, "type": "invalid_request_error"} | fields})


def flat(status, message, kind="invalid_request_error"):
    return Refusal(status, {"object": "error", "message": message, "type": kind, "param": None, "code": None})


def google(status, message, **fields):
    return Refusal(status, [{"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT"} | fields}])


def grok(message):
    return Refusal(400, {"code": "Client specified an invalid argument", "error": message})


def _assistant_messages(body):
    return [(position, one) for position, one in enumerate(body["messages"]) if one["role"] == "assistant"]


def _calls(body):
    return [call for message in body["messages"] for call in message.get("tool_calls") or ()]


def _format(body):
    return (body.get("response_format") or {}).get("type", "text")


def check_tool_names(provider, body):
    pattern, refusal = TOOL_NAMES.get(provider, (".*", None))
    for each in [*body.get("tools", ()), *_calls(body)]:
        if not re.fullmatch(pattern, name := each["function"]["name"]):
            raise refusal(name)


def _openai_tool_name(name):
    fault = "string too long" if len(name) > 64 else "string does not match pattern"
    return nested(400, f"Invalid 'tools[0].function.name': {fault}.", param="tools[0].function.name")


def check_template(body):
    """As Qwen3.8's chat template does, which a server hands the effort to."""
    if (effort := body.get("reasoning_effort", "xhigh")) not in ("low", "medium", "xhigh"):
        words = f"Unexpected reasoning effort {effort}. Supported types are xhigh (default), medium, and low."
        raise nested(500, words, type="InternalServerError", code=500)


def check_openai(body):
    for name in body.keys() & {"top_k", "continue_final_message", "add_generation_prompt", "guided_json"}:
        raise nested(400, f"Unrecognized request argument supplied: {name}")
    for call in _calls(body):
        if len(call["id"]) > 40:
            words = "string too long. Expected a string with maximum length 40"
            raise nested(400, f"Invalid 'messages[1].tool_calls[0].id': {words}, but got a longer string instead.")
    if (body.get("max_completion_tokens") or 0) > HIGHEST_LIMIT:
        raise nested(400, f"max_tokens is too large. This model supports at most {HIGHEST_LIMIT} completion tokens.")
    if body["model"] != REASONING_MODEL:
        return
    if "max_tokens" in body:
        words = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        raise nested(400, f"Unsupported parameter: {words}", param="max_tokens", code="unsupported_parameter")
    if (effort := body.get("reasoning_effort", "low")) not in ("none", "low", "medium", "high"):
        words = (
            f"does not support '{effort}' with this model. Supported values are: 'none', 'low', 'medium', and 'high'."
        )
        raise nested(400, f"Unsupported value: 'reasoning_effort' {words}", code="unsupported_value")
    if body.get("temperature", 1) != 1:
        words = f"does not support {body['temperature']} with this model. Only the default (1) value is supported."
        raise nested(400, f"Unsupported value: 'temperature' {words}", param="temperature", code="unsupported_value")


def check_groq(body):
    for name in body.keys() & {"top_k", "continue_final_message", "add_generation_prompt"}:
        raise nested(400, f"property '{name}' is unsupported")
    allowed = {"role", "content", "name", "tool_calls", "function_call"}
    allowed |= {"reasoning"} if body["model"] == REASONING_MODEL else set()
    for position, message in _assistant_messages(body):
        in_calls = {name for call in message.get("tool_calls") or () for name in call} - {"id", "type", "function"}
        for name in sorted(message.keys() - allowed | in_calls):
            place = f"'messages.{position}' : "
            rule = f"[({place}property '{name}' is unsupported)]"
            raise nested(400, f"{place}for 'role:assistant' the following must be satisfied{rule}")
    if body.get("tools") and body["model"] == PLAIN_MODEL:
        raise nested(400, "`tool calling` is not supported with this model")
    if _format(body) == "json_schema" and body["model"] == PLAIN_MODEL:
        raise nested(400, "This model does not support response format `json_schema`")


_MISTRAL_FIELDS = {
    *("model", "messages", "stream", "stream_options", "temperature", "top_p", "max_tokens", "stop", "random_seed"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "presence_penalty", "frequency_penalty", "n"),
}


def check_mistral(body):
    _check_mistral_schema(body)
    messages = body["messages"]
    for call in _calls(body):
        if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            words = f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
            raise flat(400, words, "invalid_function_call")
    order = "invalid_request_message_order"
    if [call["id"] for call in _calls(body)] != [one["tool_call_id"] for one in messages if one["role"] == "tool"]:
        raise flat(400, "Not the same number of function calls and responses", order)
    for earlier, later in pairwise(message["role"] for message in messages):
        if (earlier, later) in (("tool", "user"), ("tool", "system"), ("assistant", "system")):
            raise flat(400, f"Unexpected role '{later}' after role '{earlier}'", order)
    if messages[-1]["role"] == "assistant" and not messages[-1].get("prefix"):
        words = "Expected last role User or Tool (or Assistant with prefix True) for serving but got assistant"
        raise flat(400, words, order)


def check_mistral_fields(body, *known):
    _check_mistral_schema({"messages": []} | body, {"messages", "model", "input", *known})


def _check_mistral_schema(body, known=_MISTRAL_FIELDS):
    places = [["body", name] for name in body.keys() - known]
    for position, message in _assistant_messages(body):
        extras = message.keys() - {"role", "content", "tool_calls", "prefix"}
        places += (["body", "messages", position, "assistant", name] for name in extras)
    problems = [{"type": "extra_forbidden", "loc": place, "msg": "Extra inputs are not permitted"} for place in places]
    if any(message["role"] == "developer" for message in body["messages"]):
        words = "Input tag 'developer' found using 'role' does not match any of the expected tags"
        problems.append({"type": "union_tag_invalid", "loc": ["body", "messages", 0], "msg": words})
    if problems:
        raise flat(422, {"detail": problems})


def check_gemini(body):
    for name in body.keys() & {"store", "top_k", "continue_final_message"}:
        raise google(400, f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
    if "max_tokens" in body and "max_completion_tokens" in body:
        raise google(400, "max_tokens and max_completion_tokens cannot both be set")
    for _, message in _assistant_messages(body):
        if message.get("refusal", "") is None:
            raise google(400, "Value is not a string: null")
        for call in (message.get("tool_calls") or ())[:1]:
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            if signature is None:
                raise google(400, "Function call is missing a thought_signature in functionCall parts.")
            if signature not in (SIGNATURE, "skip_thought_signature_validator"):
                raise google(400, "Corrupted thought signature.")


def check_deepseek(body):
    if any(message["role"] == "developer" for message in body["messages"]):
        raise nested(400, "Failed to deserialize the JSON body: messages[0].role: unknown variant `developer`")
    if body.get("tools") and any("reasoning_content" not in message for _, message in _assistant_messages(body)):
        raise nested(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")
    if _format(body) == "json_schema":
        raise nested(400, "This response_format type is unavailable now")
    is_thinking = body["model"] == REASONING_MODEL and body.get("thinking") != {"type": "disabled"}
    if is_thinking and body.get("tool_choice", "auto") not in ("auto", "none"):
        raise nested(400, "Thinking mode does not support this tool_choice")


def check_xai(body):
    if body["model"] == REASONING_MODEL and body.get("stop"):
        raise grok("Argument not supported on this model: stop")
    if body["model"] == REASONING_MODEL and "presence_penalty" in body:
        raise grok(f"Model {body['model']} does not support parameter presencePenalty.")
    if body["model"] == REASONING_MODEL and "frequency_penalty" in body:
        raise grok(f"Model {body['model']} does not support parameter frequencyPenalty.")


def check_vllm(body):
    check_template(body)
    if body.get("continue_final_message") and body.get("add_generation_prompt", True):
        raise nested(400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    if body.get("tools") and body["model"] == PLAIN_MODEL:
        raise nested(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')


def check_openrouter(body):
    if body.get("tools") and body["model"] == PLAIN_MODEL:
        raise nested(404, "No endpoints found that support tool use.", code=404)
    lacking = {PLAIN_MODEL: "response_format", REASONING_MODEL: "temperature"}[body["model"]]
    if lacking in body and body.get("provider", {}).get("require_parameters"):  # otherwise it is ignored
        raise nested(404, "No endpoints found that can handle the requested parameters.", code=404)


CHECKS = {
    "azure": check_openai,
    "deepseek": check_deepseek,
    "gemini": check_gemini,
    "groq": check_groq,
    "mistral": check_mistral,
    "openai": check_openai,
    "openrouter": check_openrouter,
    "sglang": check_template,
    "vllm": check_vllm,
    "xai": check_xai,
}
TOOL_NAMES = {
    **dict.fromkeys(("openai", "azure"), (_SHORT_NAME, _openai_tool_name)),
    # Their words are not known.
    **dict.fromkeys(("groq", "bedrock", "deepseek", "xai"), (_SHORT_NAME, lambda name: nested(400, "Bad tool."))),
    "gemini": ("[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", lambda name: google(400, "name: Invalid function name.")),
    "mistral": (_SHORT_NAME, lambda name: flat(400, f"Function name was {name} but must be a-z, A-Z, 0-9.")),
}
BAD_KEY = {
    "gemini": google(400, "Please pass a valid API key"),
    "vllm": Refusal(401, {"error": "Unauthorized"}),
    "xai": grok("Incorrect API key provided: sk***ng."),
}
UNKNOWN_MODEL = {
    "azure": nested(404, "The API deployment for this resource does not exist.", code="DeploymentNotFound"),
    "deepseek": nested(400, "Model Not Exist"),
    "mistral": flat(400, "Invalid model: absent", "invalid_model"),
    "openrouter": nested(400, "absent is not a valid model ID", code=400),
}
OVERFLOW = {
    "bedrock": nested(400, "Input is too long for requested model."),
    "deepseek": nested(400, "This model's maximum context length is 4096 tokens."),
    "gemini": google(400, "The input token count (5000) exceeds the maximum number of tokens allowed (4096)."),
    "mistral": flat(400, "Prompt contains 5000 tokens, too large for model with 4096 maximum context length"),
    "openrouter": nested(400, "Provider returned error", metadata={"error_type": "context_length_exceeded"}),
    "sglang": flat(400, "The input (5000 tokens) is longer than the model's context length (4096 tokens)."),
    "vllm": nested(400, "The decoder prompt (length 5000) is longer than the maximum model length of 4096."),
    "xai": grok("This model's maximum prompt length is 4096 but the request contains 5000 tokens."),
}
