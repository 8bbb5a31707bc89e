"""Starts `python -m gateway` as a fork of a process that has already imported what it always needs.

Importing is most of what a command costs, and the tests run over a thousand. A fork is a process like any other:
it has its own id, folder, environment and streams, loads commands and features itself, and ends as Python does.
`multiprocessing` has such a server too, but its children end without Python's clean-up, where faults also show.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import selectors
import signal
import socket
import subprocess
import sys
from contextlib import suppress

PRELOADED = (
    "aiohttp.web",
    "psycopg",
    "click",
    "filelock",
    "httptools",
    "jinja2",
    "msgspec",
    "prometheus_client",
    "rich.console",
    "rich.progress",
    "rich.table",
    "uvloop",
    "yaml",
    # `serve` has these before it listens. Any more would hide what goes wrong when code is loaded late.
    "gateway.cli.serve",
    "gateway.server.lifecycle",
)
# Python and those libraries read such variables once, as they load.
_READ_AT_START = ("PYTHON", "SSL_", "LANG", "LC_", "TZ")
_ENV_AT_START = dict(os.environ)


def can_fork(env):
    """Whether a fork with this environment is the same as a new interpreter with it."""

    def read_at_start(variables):
        return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}

    return read_at_start(env) == read_at_start(_ENV_AT_START)


class Fork:
    """The part of `subprocess.Popen` that tests use. The three streams are open files."""

    def __init__(self, arguments, cwd, env, stdin, stdout, stderr):
        self.returncode = None
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(_server(), [b"."], [file.fileno() for file in (stdin, stdout, stderr, theirs)])
            ours.sendall(json.dumps([arguments, os.path.abspath(cwd or "."), env]).encode() + b"\n")
            self._reports = ours.makefile("rb", buffering=0)
        self.pid = int(self._reports.readline())

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired("gateway", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _status_within(self, seconds):
        if self.returncode is None:
            with selectors.DefaultSelector() as selector:
                selector.register(self._reports, selectors.EVENT_READ)
                has_ended = selector.select(seconds)
            if has_ended:
                with self._reports:
                    self.returncode = int(self._reports.readline())
        return self.returncode


@functools.cache
def _server():
    """A connection to this process's server, which ends when that closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        # Python takes its streams for what they were at its start, and only a pipe can stand for any kind.
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, __file__, str(theirs.fileno())]
        server = subprocess.Popen(command, env=_ENV_AT_START, pass_fds=[theirs.fileno()], **streams)
    atexit.register(server.communicate)
    atexit.register(ours.close)
    return ours


def _fork_on_request(requests):
    """Returns only in a new process, with its arguments."""
    signal.signal(signal.SIGCHLD, _reap)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_and_watch(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def _reap(number, frame):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_and_watch(stdin, stdout, stderr, connection):
    """Only a parent can learn how a process ended, so one stays behind to report that."""
    for number, descriptor in enumerate((stdin, stdout, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with socket.socket(fileno=connection) as client, client.makefile("rb") as lines:
        arguments, folder, env = json.loads(lines.readline())
        if pid := os.fork():
            try:
                client.sendall(b"%d\n" % pid)
                client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    return arguments


if __name__ == "__main__":
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each fork's collector would write to every page that it shares
    sys.argv[1:] = _fork_on_request(socket.socket(fileno=int(sys.argv[1])))
    sys.path[0] = os.getcwd()
    runpy.run_module("gateway", run_name="__main__", alter_sys=True)
