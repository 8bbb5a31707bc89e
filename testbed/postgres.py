"""Runs a real, throwaway PostgreSQL on loopback."""

import asyncio
import os
import pwd
import secrets
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import asyncpg
import psutil

from testbed.harness import free_port
from testbed.provision import postgresql

USER = "gateway"


class PostgresServer:
    """`settings` are the server's own. Without `fsync`, a commit survives `kill` but not the machine's crash."""

    def __init__(self, folder, **settings):
        self.port = free_port()
        self.password = secrets.token_hex(12)
        self.process = None
        self._folder = folder
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",
            "shared_buffers": "32MB",
            "dynamic_shared_memory_type": "mmap",  # in the data folder, so that `kill` leaves nothing elsewhere
        } | settings
        self._programs, self._identity = postgresql(), {}
        (folder / "password").write_text(self.password)
        if os.geteuid() == 0:
            self._leave_root()
        options = ["--username", USER, "--pwfile", "password", "--auth", "scram-sha-256", "--no-sync"]
        initdb = self._spawn("initdb", "--pgdata", "data", "--encoding", "UTF8", "--locale", "C", *options)
        assert initdb.wait() == 0, self.log

    @property
    def log(self):
        return (self._folder / "server.log").read_text(errors="replace")

    def url(self, database="postgres"):
        return f"postgresql://{USER}:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self, options=""):
        """The URL of a new, empty database."""
        name = f"log_{secrets.token_hex(6)}"
        query(self.url(), f"CREATE DATABASE {name} STRATEGY FILE_COPY {options}")  # which is the quicker one
        return self.url(name)

    def start(self):
        """Also after `kill` or `stop`, on the same port and with the same data."""
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        self.process = self._spawn("postgres", "-D", "data", *options)
        deadline = time.monotonic() + 90
        while True:
            with suppress(OSError, asyncpg.CannotConnectNowError):
                query(self.url(), "SELECT 1")
                return
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)

    def processes(self):
        server = psutil.Process(self.process.pid)
        return [server, *server.children()]

    def kill(self):
        """As `kill -9` of all its processes at once."""
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no more of them
        processes = self.processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    def stop(self, number=signal.SIGINT):
        """SIGINT is PostgreSQL's fast shutdown. SIGQUIT also skips the checkpoint."""
        self.process.send_signal(number)
        self.process.wait()

    def _leave_root(self):
        """PostgreSQL refuses to run as root."""
        nobody = pwd.getpwnam("nobody")
        for path in (self._folder, self._folder / "password"):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _spawn(self, program, *arguments):
        with (self._folder / "server.log").open("ab") as log:
            return subprocess.Popen(
                [self._programs / program, *arguments],
                cwd=self._folder,
                env={"TZ": "UTC"},
                stdout=log,
                stderr=log,
                **self._identity,
            )


@contextmanager
def running_postgres(**settings):
    """Yields a started PostgresServer. Its folder is not pytest's, which only its owner can enter."""
    with tempfile.TemporaryDirectory(prefix="gateway-postgres-") as folder:
        server = PostgresServer(Path(folder), **settings)
        try:
            server.start()
            yield server
        finally:
            server.stop(signal.SIGQUIT)


def query(url, sql, *values):
    """The rows of one statement, as dicts. It blocks, and works beside a running event loop."""

    async def fetch():
        connection = await asyncpg.connect(url, ssl=False)
        try:
            return [dict(row) for row in await connection.fetch(sql, *values)]
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, fetch()).result()
