"""What a person pastes to point a client at the gateway. docs/guides/clients.md has the same settings."""

import json
import shlex

from gateway.core.jsonio import Json


def client_settings(address: str, model: Json) -> dict[str, str]:
    """By the client's name. `model` is an entry of /v1/models. Each reads the key from GATEWAY_KEY."""
    name, context = model["id"], model.get("context_length")
    in_shell = shlex.quote(name)
    quoted, base_url = (json.dumps(text, ensure_ascii=False) for text in (name, f"{address}/v1"))
    openai = [
        "import os",
        "from openai import OpenAI",
        "",
        f'client = OpenAI(base_url={base_url}, api_key=os.environ["GATEWAY_KEY"])',
        f'print(client.responses.create(model={quoted}, input="Hello").output_text)',
    ]
    claude_code = [
        f"export ANTHROPIC_BASE_URL={shlex.quote(address)}",
        'export ANTHROPIC_AUTH_TOKEN="$GATEWAY_KEY"',
        f"export ANTHROPIC_MODEL={in_shell}",
        *(f"export ANTHROPIC_DEFAULT_{size}_MODEL={in_shell}" for size in ("HAIKU", "SONNET", "OPUS")),
        *([f"export CLAUDE_CODE_MAX_CONTEXT_TOKENS={int(context)}"] if context else []),
        "export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
    ]
    codex = [
        "# ~/.codex/config.toml",
        f"model = {quoted}",
        'model_provider = "gateway"',
        *([f"model_context_window = {int(context)}"] if context else []),
        'web_search = "disabled"',
        "",
        "[model_providers.gateway]",
        'name = "Gateway"',
        f"base_url = {base_url}",
        'env_key = "GATEWAY_KEY"',
        'wire_api = "responses"',
    ]
    return {"OpenAI SDK": "\n".join(openai), "Claude Code": "\n".join(claude_code), "Codex": "\n".join(codex)}
