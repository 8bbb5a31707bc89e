"""Runs a real, throwaway PostgreSQL on loopback, with a replica or a PgBouncer if need be."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from testbed.harness import free_port
from testbed.provision import postgresql

USER = "gateway"
PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")  # conda-forge has none

_JSON_AS_TEXT = AdaptersMap(psycopg.adapters)
_JSON_AS_TEXT.register_loader("json", TextLoader)
_JSON_AS_TEXT.register_loader("jsonb", TextLoader)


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
        options += ["--set", "scram_iterations=1"]  # by default, hashing is most of what a connection costs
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

    def drop_databases(self):
        """All that `create_database` has made."""
        with session(self.url()) as connection:
            for row in connection.execute("SELECT datname FROM pg_database WHERE datname LIKE 'log%'").fetchall():
                connection.execute(f"DROP DATABASE {row['datname']} WITH (FORCE)")

    def start(self):
        """Also after `kill` or `stop`, on the same port and with the same data."""
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        self.process = self._spawn("postgres", "-D", "data", *options)
        self._await_answer(self.process, self.url())

    def make_replica(self):
        """A base backup, which receives nothing later. So it is a replica that has fallen behind."""
        options = ["--dbname", self.url(), "--pgdata", "replica", "--checkpoint", "fast", "--no-sync"]
        assert self._spawn("pg_basebackup", *options).wait() == 0, self.log
        (self._folder / "replica" / "standby.signal").touch()

    def fail_over(self):
        """Kill the server, and promote the replica at its address."""
        self.kill()
        shutil.rmtree(self._folder / "data")
        (self._folder / "replica").rename(self._folder / "data")
        self.start()
        query(self.url(), "SELECT pg_promote()")

    def use_tls(self):
        """Restart with a certificate for `localhost`, which signs itself. Returns its file."""
        files = ["-keyout", "data/server.key", "-out", "data/server.crt"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        assert self._spawn("openssl", "req", "-x509", *key, "-subj", "/CN=localhost", *files).wait() == 0, self.log
        self._settings["ssl"] = "on"
        self.stop()
        self.start()
        return self._folder / "data" / "server.crt"

    @contextmanager
    def pooled(self, url, mode="transaction"):
        """Yields a URL that leads to the same database through a PgBouncer."""
        port = free_port()
        (self._folder / "users").write_text(f'"{USER}" "{self.password}"')
        (self._folder / f"{port}.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = users\npool_mode = {mode}\nserver_round_robin = 1\n"
            "server_login_retry = 1\n"  # by default it refuses clients for 15 s after the server was away
        )
        url = url.replace(f":{self.port}/", f":{port}/")
        with self._spawn(PGBOUNCER, f"{port}.ini") as process:
            try:
                self._await_answer(process, url)
                yield url
            finally:
                process.kill()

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

    def _await_answer(self, process, url):
        deadline = time.monotonic() + 90
        while True:
            with suppress(psycopg.OperationalError):
                query(url, "SELECT 1")
                return
            assert process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)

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
def running_postgres(parent=None, **settings):
    """Yields a started PostgresServer. Its folder is not pytest's, which only its owner can enter."""
    with tempfile.TemporaryDirectory(prefix="gateway-postgres-", dir=parent) as folder:
        server = PostgresServer(Path(folder), **settings)
        try:
            server.start()
            yield server
        finally:
            server.stop(signal.SIGQUIT)


def session(url):
    """A connection of the test's own. Its statements name their values as $1."""
    options = {"cursor_factory": psycopg.RawCursor, "row_factory": dict_row, "context": _JSON_AS_TEXT}
    return psycopg.connect(url, autocommit=True, **options)


def query(url, sql, *values):
    """The rows of one statement, as dicts."""
    with session(url) as connection:
        cursor = connection.execute(sql, values)
        return [] if cursor.rownumber is None else cursor.fetchall()
