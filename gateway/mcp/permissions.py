"""Which servers and tools a key may use. It depends on the configuration alone."""

from collections.abc import Sequence

from gateway.config.schema import Key, McpServer, Rules
from gateway.core.patterns import first_match


def refusal(server: McpServer, held_to: Sequence[Rules], tool: str | None = None) -> str | None:
    """Why the tool may not be used, or without one, why none of the server's may. `held_to` are keys and teams."""
    for rules in held_to:
        whose = "This key" if isinstance(rules, Key) else "This key's team"
        if rules.private_only and not server.private:
            return f"{whose} is `private_only`, and the MCP server '{server.name}' is not private"
        if rules.mcp is None and isinstance(rules, Key) and rules.team:
            continue  # it has its team's
        parts = (pattern.partition("/") for pattern in rules.mcp or ())
        tools = [tools or "*" for servers, _, tools in parts if first_match([servers], server.name)]
        if not tools:
            return f"{whose} may not use the MCP server '{server.name}'"
        if tool is not None and not first_match(tools, tool):
            return f"{whose} may not use the tool '{tool}' of the MCP server '{server.name}'"
    allow = ("*",) if server.allow is None else server.allow
    if tool is not None and (first_match(server.deny, tool) or not first_match(allow, tool)):
        return f"The gateway does not offer the tool '{tool}' of the MCP server '{server.name}'"
    return None
