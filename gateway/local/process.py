"""One child process, under a watchdog that ends it when the gateway goes."""

import asyncio
import errno
import os
import random
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_WATCHDOG = Path(__file__).with_name("watchdog.py")
_STOP_SECONDS = 10  # well past the watchdog's own grace
_PORTS = range(20_000, 30_000)  # below those that a system hands out, and those of Kubernetes
_KEPT_BYTES = 16384
_SHOWN_CHARACTERS = 1500
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL|_PROXY", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6
# Whole words, since TGI reads settings such as MAX_TOTAL_TOKENS.
_WITHHELD_NAME = re.compile("(^|_)(KEY|TOKEN|SECRET|(PG)?PASS(WORD)?|CREDENTIALS?|HEADERS|WEBHOOK)(_|$)", re.IGNORECASE)
_FOR_DOWNLOADS = ("HF_", "HUGGING_FACE_")
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/@]+@")  # such as the database's
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ADDRESS = re.compile(r"(\w+://)?127\.0\.0\.1(:\d+)?")


def free_port() -> int:
    """A server may take minutes to listen. A port of the system's choosing could be given to another meanwhile."""
    for port in random.sample(_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(errno.EADDRINUSE, "no port is free")


def inherited_environment() -> dict[str, str]:
    """This process's, without its secrets. A model's server runs code that came with the model."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_FOR_DOWNLOADS)
        or not (_WITHHELD_NAME.search(name) or value.startswith(("postgres://", "postgresql://")))
    }


class Process(asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport

    def __init__(self, environment: dict[str, str]) -> None:
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = loop.create_future()
        self.output_ended: asyncio.Future[None] = loop.create_future()
        self._output = bytearray()
        self._environment = environment

    async def start(self, command: Sequence[str], directory: Path) -> None:
        # In a session of its own, Ctrl-C does not reach it while the gateway is finishing its requests.
        self._transport, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: self,
            *(sys.executable, "-I", "-S", str(_WATCHDOG), *command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=directory,
            env=self._environment,
            start_new_session=True,
        )

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output += data
        del self._output[:-_KEPT_BYTES]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.output_ended.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)

    async def stop(self) -> None:
        """Return once it has gone and its output has been read."""
        if lifeline := self._transport.get_pipe_transport(0):
            lifeline.close()
        await asyncio.wait([self.exited], timeout=_STOP_SECONDS)
        if os.name == "posix":  # in case the watchdog itself was killed
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)
        await asyncio.wait([self.exited, self.output_ended], timeout=1)
        self._transport.close()

    def ending(self) -> str:
        status = self._transport.get_returncode() or 0
        if status < 0 or status > 128:
            with suppress(ValueError):
                return f"was killed by {signal.Signals(-status if status < 0 else status - 128).name}"
        return f"exited with status {status}"

    def last_output(self) -> str | None:
        """The end of what it printed, without secrets. Some servers print their settings, keys included."""
        text = _ESCAPES.sub("", self._output.decode(errors="replace"))
        secrets = (value for name, value in self._environment.items() if _SECRET_NAME.search(name))
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "[redacted]")
        text = _URL_PASSWORD.sub(r"\1[redacted]@", text)
        return _ADDRESS.sub("[upstream]", text).strip()[-_SHOWN_CHARACTERS:] or None
