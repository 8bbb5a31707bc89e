"""Starting, signals, and stopping without losing a record."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from aiohttp import web

from gateway import __version__
from gateway.audit.commit import open_committer
from gateway.audit.dashboard_links import LINK_EVENT, new_link
from gateway.audit.rules import rules_of
from gateway.audit.upkeep.chores import run_chores, watch_log
from gateway.config.schema import Config
from gateway.core.errors import ApiError
from gateway.core.malloc import tune_malloc
from gateway.pipeline.state import Gateway
from gateway.server.clock import new_event_loop
from gateway.server.handover import Handover
from gateway.server.listener import Listener, drop_stalled_clients
from gateway.server.logs import ProcessLog
from gateway.server.reload import Reloader
from gateway.server.routes import create_app, model_routes
from gateway.server.shortcuts import route_directly

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1
_THREAD_TURN_SECONDS = 0.001  # beside a busy thread, the loop waits this long after each of its system calls


def run(config: Config, sha256: str | None, path: Path | None, listen: str | None, watch: bool) -> None:
    """Serve until SIGTERM or SIGINT."""
    tune_malloc()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(config, sha256, path, listen, watch))


async def _serve(config: Config, sha256: str | None, path: Path | None, listen: str | None, watch: bool) -> None:
    process_log = ProcessLog(config.log_format)
    process_log.install()
    node = config.node or socket.gethostname()
    committer = await open_committer(config.audit, node)
    gateway = Gateway(config, node, committer)
    gateway.observers.append(process_log.note_request)
    reloader = Reloader(gateway, path, listen)
    stop_signals: asyncio.Queue[None] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, reloader.request)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop_signals.put_nowait, None)
    app = create_app(gateway)
    handover = Handover(app) if config.reuse_port else None
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_LAST_WORDS_SECONDS)
    await runner.setup()
    assert runner.server is not None
    route_directly(runner.server, model_routes(gateway))
    tasks = [asyncio.create_task(reloader.watch())] if watch else []
    deadline = 0.0

    def is_out_of_time() -> bool:
        """For stopping: its time is up, or a second signal has come."""
        return time.monotonic() >= deadline or not stop_signals.empty()

    try:
        await gateway.start()
        chores = run_chores(gateway.log, lambda: gateway.config.audit, gateway.node, gateway.add_spend)
        batches = partial(gateway.features.load, "batches")
        watching = watch_log(gateway.log, gateway.disable_users, lambda: batches().wake(), lambda: batches().sweep())
        stalls = drop_stalled_clients(gateway, runner.server)
        tasks += map(asyncio.create_task, (chores, watching, stalls, reloader.run()))
        listening = await Listener(gateway, runner.server).listen()
        host, port = listening.sockets[0].getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        start = {"version": __version__, "sha256": sha256, "interrupted": committer.interrupted_at_start}
        gateway.writer.add_event("start", start | {"address": address})
        gateway.writer.add_event("rules", rules_of(config))
        invitation = None if gateway.keyring.is_required else _invite_to_dashboard(gateway, address)
        await gateway.writer.commit_pending()  # whoever reads the lines below may act on them at once
        _tune_collector()
        sys.setswitchinterval(_THREAD_TURN_SECONDS)
        log.info("Listening on http://%s and recording to %s", address, config.audit.database)
        if invitation:
            log.info(invitation)
        await stop_signals.get()
        loop.add_signal_handler(signal.SIGHUP, lambda: None)
        if handover:
            gateway.is_handing_over = True
            await handover.begin(listening, runner.server)
        else:
            gateway.is_stopping = True
        listening.close()
        seconds = gateway.config.timeouts.shutdown
        log.info("Stopping: %d requests have %g s to finish", len(gateway.running), seconds)
        deadline = time.monotonic() + seconds
        gateway.writer.add_event("stop", {"interrupted": await _drain(gateway, is_out_of_time, handover)})
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await runner.cleanup()
        unwritten = await gateway.close(is_out_of_time)
        if unwritten:
            log.error("AUDIT LOG INCOMPLETE: the last %d writes of requests and events are lost", unwritten)
        process_log.flush()
    if unwritten:
        raise SystemExit(1)


def _invite_to_dashboard(gateway: Gateway, address: str) -> str:
    """Others may read a process log that is collected, so only a terminal gets the link."""
    if not sys.stderr.isatty():
        return "`gateway dashboard` prints a link to the dashboard"
    link, detail = new_link(address)
    gateway.writer.add_event(LINK_EVENT, detail)
    return f"The dashboard is at {link}"


async def _drain(gateway: Gateway, is_out_of_time: Callable[[], bool], handover: Handover | None) -> int:
    """Let requests finish, until time is up. Returns how many had to be ended."""
    while not is_out_of_time():
        expects_more = handover is not None and handover.expects_more(is_busy=bool(gateway.running))
        if not (gateway.running or expects_more):
            break
        await asyncio.sleep(0.02)
    gateway.is_stopping = True
    requests = list(gateway.running.values())
    for running in requests:
        running.stop(
            ApiError(503, "The gateway stopped before the request ended", "shutting_down", outcome="interrupted")
        )
    if requests:
        await asyncio.wait([running.task for running in requests], timeout=_LAST_WORDS_SECONDS)
    return len(requests)


def _tune_collector() -> None:
    # What exists now lives for good, and a request's objects are freed by their reference counts.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
