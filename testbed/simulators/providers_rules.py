"""What each provider refuses, and in which words: from the vendors' documentation and from public bug reports."""

import re
from itertools import pairwise

SIGNATURE = "CiQB+/signed/thoughts==" * 8
REASONING_MODEL = "thinker"
PLAIN_MODEL = "plain"  # takes neither reasoning nor tools
HIGHEST_LIMIT = 16384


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


def _check_mistral_schema(body):
    places = [["body", name] for name in body.keys() - _MISTRAL_FIELDS]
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


def check_xai(body):
    if body["model"] == REASONING_MODEL and body.get("stop"):
        raise grok("Argument not supported on this model: stop")
    if body["model"] == REASONING_MODEL and "presence_penalty" in body:
        raise grok(f"Model {body['model']} does not support parameter presencePenalty.")


def check_vllm(body):
    if body.get("continue_final_message") and body.get("add_generation_prompt", True):
        raise nested(400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    if body.get("tools") and body["model"] == PLAIN_MODEL:
        raise nested(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')


def check_openrouter(body):
    if body.get("tools") and body["model"] == PLAIN_MODEL:
        raise nested(404, "No endpoints found that support tool use.", code=404)


CHECKS = {
    "azure": check_openai,
    "deepseek": check_deepseek,
    "gemini": check_gemini,
    "groq": check_groq,
    "mistral": check_mistral,
    "openai": check_openai,
    "openrouter": check_openrouter,
    "vllm": check_vllm,
    "xai": check_xai,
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
