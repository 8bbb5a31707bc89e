"""One gateway and its simulators, kept for a whole test module."""

import dataclasses
from contextlib import AsyncExitStack

from testbed.harness import GatewayProcess, serve_app


class Rig(AsyncExitStack):
    async def serve(self, app) -> str:
        runner, url = await serve_app(app)
        self.push_async_callback(runner.cleanup)
        return url

    async def gateway(self, folder, upstreams, **settings) -> GatewayProcess:
        gateway = GatewayProcess(folder, {"upstreams": upstreams} | settings)
        self.callback(_assert_no_traceback, gateway)
        self.push_async_callback(gateway.close)
        return await gateway.start()


def _assert_no_traceback(gateway: GatewayProcess) -> None:
    assert "Traceback" not in gateway.log, gateway.log


def reset(simulator, *kept: str):
    """Put a simulator back as it was made. Its lists stay the same objects, since its application holds them."""
    new = type(simulator)()
    for field in dataclasses.fields(simulator):
        value = getattr(new, field.name)
        if field.name in (*kept, "_tasks", "active"):
            continue
        if isinstance(value, list):
            getattr(simulator, field.name)[:] = value
        else:
            setattr(simulator, field.name, value)
    return simulator


def dropped(reply) -> set[str]:
    return set(reply.headers.get("x-gateway-dropped-params", "").replace(",", " ").split())


def finish_reason(reply) -> str:
    choices = reply.choices if reply.headers["Content-Type"] == "text/event-stream" else reply.json["choices"]
    (reason,) = filter(None, (choice["finish_reason"] for choice in choices))
    return reason
