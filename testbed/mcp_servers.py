"""MCP servers on loopback: the official SDK's, and a scripted one for what the SDK would never send."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Annotated

import httpx2
import uvicorn
from aiohttp import web
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from pydantic import BaseModel, Field

from testbed.harness import until
from testbed.scripted import Seen


@asynccontextmanager
async def running(server, **options):
    """Yields the URL of an SDK's server, which speaks both eras."""
    config = uvicorn.Config(server.streamable_http_app(**options), log_level="critical", timeout_graceful_shutdown=1)
    process = uvicorn.Server(config)
    process.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(process.serve([listener]))
        await until(lambda: process.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            process.should_exit = True
            await serving


@asynccontextmanager
async def sdk_client(url, key, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


class Person(BaseModel):
    username: str
    email: str


def tickets():
    """It notes each ticket in `opened`."""
    server = MCPServer("tickets", instructions="Open a ticket for each fault.", log_level="CRITICAL")
    server.opened = []

    @server.tool()
    async def open_ticket(title: str, ctx: Context) -> str:
        """Open a ticket."""
        await ctx.report_progress(1, 2)
        server.opened.append(title)
        return f"Opened ticket {len(server.opened)}"

    @server.tool()
    async def assign(ctx: Context) -> str:
        """Ask who takes the ticket."""
        return f"Assigned to {(await ctx.elicit('Who?', Person)).data.username}"

    @server.tool()
    def delete_ticket(number: int) -> str:
        """Delete a ticket."""
        return server.opened.pop(number - 1)

    @server.resource("tickets://all")
    def everything() -> str:
        return ", ".join(server.opened)

    return server


def conformance_fixture():
    """The tools that the conformance suite calls by name."""
    server = MCPServer("fixture", log_level="CRITICAL")
    image, tool = Image(data=b"\x89PNG", format="png"), server.tool
    resource = types.EmbeddedResource(
        resource=types.TextResourceContents(uri="test://a", mime_type="text/plain", text="a")
    )
    results = {
        "test_simple_text": "This is a simple text response for testing.",
        "test_image_content": image,
        "test_audio_content": Audio(data=b"RIFF", format="wav"),
        "test_embedded_resource": resource,
        "test_multiple_content_types": ["Several types:", image, resource],
    }
    for name, result in results.items():
        tool(name, description="Gives a fixed result.")(_giving(result))

    @tool(description="Fails.")
    def test_error_handling():
        raise ValueError("This tool always fails")

    @tool(description="Logs.")
    async def test_tool_with_logging(ctx: Context):
        for step in ("Tool execution started", "Tool processing data", "Tool execution completed"):
            await ctx.info(step)
        return "Done"

    @tool(description="Reports its progress.")
    async def test_tool_with_progress(ctx: Context):
        for done in (0, 50, 100):
            await ctx.report_progress(done, 100)
            await asyncio.sleep(0.05)
        return "Done"

    @tool(description="Asks the client's model.")
    async def test_sampling(prompt: str, ctx: Context):
        message = types.SamplingMessage(role="user", content=types.TextContent(text=prompt))
        answer = await ctx.session.create_message([message], max_tokens=100, related_request_id=ctx.request_id)
        return f"LLM response: {answer.content.text}"

    @tool(description="Asks the user.")
    async def test_elicitation(message: str, ctx: Context):
        return f"User response: {await ctx.elicit(message, Person)}"

    @tool(description="Asks the user, in the modern way.")
    def test_input_required_result_elicitation(ctx: Context) -> str | types.InputRequiredResult:
        if answer := (ctx.input_responses or {}).get("user_name"):
            return f"Hello, {answer.content['name']}!"
        schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
        question = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Name?", requested_schema=schema))
        return types.InputRequiredResult(input_requests={"user_name": question})

    @tool(description="Takes an argument in a header too.")
    def test_headers(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
        return region

    return server


def _giving(result):
    return lambda: result


def tool(name, **fields):
    return {"name": name, "description": f"Does {name}.", "inputSchema": {"type": "object"}} | fields


class ScriptedServer:
    """A legacy server with sessions, and two tools on a page. Calls get the behaviours in `script`, then `default`."""

    def __init__(self, *names, default=None):
        self.tools = [tool(name) for name in names]
        self.instructions = "Be brief."
        self.script, self.default = [], default
        self.requests = []

    @property
    def calls(self):
        return [seen for seen in self.requests if seen.body.get("method") == "tools/call"]

    def config(self, name="tickets", **settings):
        return {"name": name, "url": f"{self.url}/mcp/", "headers": {"X-Token": "the-servers-token"}} | settings

    def app(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/mcp/", self._handle)
        return app

    async def _handle(self, request):
        body = await request.json() if request.method == "POST" else {}
        self.requests.append(Seen(request.method, request.headers, body))
        params, headers = body.get("params") or {}, {}
        if self.script and (request.method == "GET" or body.get("method") == "tools/call"):
            return await self.script.pop(0)(request, body)
        if self.default and body.get("method") == "tools/call":
            with suppress(ConnectionError):  # the caller has left
                return await self.default(request, body)
        if "id" not in body or "method" not in body:
            return web.Response(status=202)
        if body["method"] == "initialize":
            capabilities = {"tools": {"listChanged": True}, "resources": {}}
            result = {"protocolVersion": "2025-06-18", "capabilities": capabilities, "instructions": self.instructions}
            headers["Mcp-Session-Id"] = f"session.{len(self.requests)}"
        elif body["method"] == "tools/list":
            start = int(params.get("cursor", 0))
            result = {"tools": self.tools[start : start + 2]}
            result |= {"nextCursor": str(start + 2)} if self.tools[start + 2 :] else {}
        else:
            result = {"content": [{"type": "text", "text": f"Did {params.get('name')}"}]}
        return web.json_response({"jsonrpc": "2.0", "id": body["id"], "result": result}, headers=headers)
