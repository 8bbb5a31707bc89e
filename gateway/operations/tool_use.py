"""A call of an MCP server's tool, or a client's answer to a question that the server asked during one."""

from gateway.core.operation import Operation


class ToolUse(Operation):
    """No upstream serves it: gateway/mcp/ does."""

    is_billed = False
    needs_recorded_reply = True


OPERATION = ToolUse()
