"""One browser and one gateway on each engine, for all the tests of a module. Each test has a window of its own."""

import pytest
import pytest_asyncio
from aiohttp.test_utils import TestServer

from testbed.browser import chromium
from testbed.harness import GatewayProcess, url_of
from testbed.scripted import ScriptedUpstream
from tests.support.pages import Window

shared = pytest_asyncio.fixture(scope="module", loop_scope="module")


@shared
async def browser():
    async with chromium() as launched:
        yield launched


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue("postgres").create_database() if request.param == "postgres" else "gateway.db"


@shared
async def site(request, database, tmp_path_factory):
    """A gateway with the module's `settings(upstream)`."""
    upstream = ScriptedUpstream()
    async with TestServer(upstream.app()) as server:
        upstream.url = url_of(server)
        config = request.module.settings(upstream) | {"audit": {"database": database}}
        gateway = await GatewayProcess(tmp_path_factory.mktemp("gateway"), config, (), None).start()
        gateway.upstream = upstream
        yield gateway
        await gateway.close()
    assert "Traceback" not in gateway.log, gateway.log


@pytest_asyncio.fixture(loop_scope="module")
async def window(browser, site, database, tmp_path):
    """On a phone where the log is SQLite, and on a desk where it is PostgreSQL."""
    size = {"width": 320 if database == "gateway.db" else 1280, "height": 700}
    async with await browser.new_context(viewport=size, base_url=site.url) as context:
        opened = Window(await context.new_page(), tmp_path)
        yield opened
    assert not opened.complaints
