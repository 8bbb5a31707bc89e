"""The routes of the MCP servers. gateway/mcp/ has the rules."""

from aiohttp import web

from gateway.config.schema import Config
from gateway.core.errors import ApiError
from gateway.mcp.dialect import McpDialect
from gateway.mcp.relay import Relay
from gateway.mcp.server import Server
from gateway.pipeline.access import origin_not_allowed
from gateway.pipeline.features import Feature
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway
from gateway.server.client import HttpClient


class McpRoutes(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._servers: dict[str, Server] = {}

    def configure(self, config: Config) -> None:
        unchanged = {name: server for name, server in self._servers.items() if server.config in config.mcp_servers}
        self._servers = {
            each.name: unchanged.get(each.name) or Server(each, self._gateway) for each in config.mcp_servers
        }

    async def handle(self, http: web.Request) -> web.StreamResponse:
        async def work(request: Request) -> None:
            if "Origin" in http.headers and not self._gateway.access.cors_headers(http.headers):
                raise origin_not_allowed()
            if server is None:
                request.recorder.exempt()
                raise ApiError(404, "There is no MCP server of that name")
            if http.method not in ("POST", "DELETE"):  # a result could come on that stream, without a row
                request.recorder.exempt()
                client.reply_headers["Allow"] = "POST, DELETE"
                raise ApiError(405, "The gateway offers no stream of a server's messages")
            relay = Relay(request, server)
            await (relay.post() if http.method == "POST" else relay.pass_on())

        server, client = self._servers.get(http.match_info["name"]), _McpClient(self._gateway, http)
        await Request(self._gateway, f"/mcp/{server.name if server else '{name}'}", McpDialect, client).serve(work)
        return client.response


class _McpClient(HttpClient):
    dialect: McpDialect

    async def send_whole(self, body: bytes) -> None:
        if body:
            await super().send_whole(body)
        else:
            self.response = web.Response(status=self.dialect.status, headers=self.reply_headers)

    async def send_error(self, error: ApiError) -> None:
        error.verbatim = self.dialect.refusal(error)
        await super().send_error(error)
