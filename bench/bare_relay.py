"""The yardstick: aiohttp and uvloop copying bytes, and nothing else. `python -m bench.bare_relay PORT UPSTREAM_PORT`"""

import sys

import aiohttp
import uvloop
from aiohttp import web
from yarl import URL

HEADERS = {"Content-Type": "application/json"}


async def create_app(upstream_port):
    paths = ("/v1/chat/completions", "/v1/messages", "/mcp/tools")
    urls = {path: URL(f"http://127.0.0.1:{upstream_port}{path}") for path in paths}
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None),
    )

    async def relay(request):
        async with session.post(urls[request.path], data=await request.read(), headers=HEADERS) as reply:
            headers = {"Content-Type": reply.headers["Content-Type"]}
            if reply.content_length is not None:
                return web.Response(body=await reply.read(), status=reply.status, headers=headers)
            response = web.StreamResponse(status=reply.status, headers=headers)
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response

    app = web.Application(client_max_size=2**25)
    app.add_routes(web.post(path, relay) for path in urls)
    return app


if __name__ == "__main__":
    web.run_app(
        create_app(sys.argv[2]),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        access_log=None,
        handler_cancellation=True,
        loop=uvloop.new_event_loop(),
    )
