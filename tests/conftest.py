import functools
import gc
import os
import shutil
import signal
import time

import pytest

from gateway.db.sqlite import files
from testbed.harness import COMMAND, SERVER_OPTIONS, GatewayProcess, running_llama_server, url_of
from testbed.ollama import running_ollama
from testbed.postgres import running_postgres
from testbed.scripted import ScriptedUpstream

# A shell's background job ignores SIGINT, and so would the children that tests send Ctrl-C to.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The threads of a model's server spin while they wait for each other, which takes the cores from the other workers.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The vendors' SDKs load many objects that last. Each full garbage collection would go through them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def close_logs():
    """A gateway has one log, and keeps its file open to the end. A worker has hundreds."""
    yield
    while files._kept_open:
        os.close(files._kept_open.popitem()[1])


@pytest.hookimpl(wrapper=True, tryfirst=True)  # so that a test's time limit begins afterwards
def pytest_runtest_protocol(item):
    _let_a_near_midnight_pass(item.path)
    return (yield)


@functools.cache
def _let_a_near_midnight_pass(file):
    """Budgets start afresh at midnight UTC. The tests of a file may share a gateway, so each file asks once."""
    if (seconds_left := 86400 - time.time() % 86400) < 120:
        time.sleep(seconds_left + 1)


# Unless told not to, each cloud's library reads the developer's own credentials and asks the metadata address.
# This is set before any test, and so holds for every process that one starts.
for name in list(os.environ):
    if name.startswith(("AWS_", "AZURE_", "CLOUDSDK_", "GCE_", "GOOGLE_", "IDENTITY_", "IMDS_", "MSI_")):
        del os.environ[name]
os.environ.update(
    dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG"), os.devnull),
    AWS_EC2_METADATA_DISABLED="true",
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
    NO_GCE_CHECK="true",
)


@pytest.fixture
def serve(aiohttp_server):
    """`await serve(app)` runs an aiohttp application on loopback, and gives its URL."""

    async def start(app, port=0):
        return url_of(await aiohttp_server(app, port=port, **SERVER_OPTIONS))

    return start


@pytest.fixture
def scripted(serve):
    """`await scripted(*behaviours, default=...)` gives a running ScriptedUpstream."""

    async def start(*script, port=0, **options):
        upstream = ScriptedUpstream(*script, **options)
        upstream.url = await serve(upstream.app(), port)
        return upstream

    return start


@pytest.fixture
async def start_gateway(tmp_path, serve):
    """`await start_gateway(upstream, ..., **other_settings)` runs the real command; each upstream is a dict."""
    gateways = []

    async def start(*upstreams, arguments=(), env=None, command=COMMAND, **settings):
        folder = tmp_path / f"gateway-{len(gateways)}"
        folder.mkdir()
        config = {"upstreams": list(upstreams)} | settings if upstreams else settings or None
        gateways.append(GatewayProcess(folder, config, arguments, env, command))
        return await gateways[-1].start()

    yield start
    for gateway in gateways:
        await gateway.close()
    for gateway in gateways:
        assert "Traceback" not in gateway.log, gateway.log


@pytest.fixture(scope="session")
def llama_url():
    """A real llama-server with two slots of 1,024 tokens."""
    with running_llama_server("-c", "2048", "-np", "2", "--alias", "smollm") as url:
        yield url


@pytest.fixture(scope="session")
def ollama_url(tmp_path_factory):
    """A real Ollama, with `smollm` and `minilm`."""
    with running_ollama(tmp_path_factory.mktemp("ollama-home")) as url:
        yield url


@pytest.fixture(scope="session")
def shared_postgres():
    """In memory where there is room. Each database is 300 files, which some disks are slow to delete."""
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 * 2**30
    with running_postgres("/dev/shm" if has_room else None, autovacuum="off") as server:
        yield server


@pytest.fixture(scope="module")
def postgres(shared_postgres):
    """A real PostgreSQL that tests share. One that kills it starts its own with `running_postgres`."""
    yield shared_postgres
    shared_postgres.drop_databases()  # or they would come to gigabytes


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty database."""
    return postgres.create_database()


@pytest.fixture
def sqlite_shell():
    shell = shutil.which("sqlite3")
    if shell is None and not os.environ.get("CI"):
        pytest.skip("the sqlite3 shell is not on PATH")
    return shell
