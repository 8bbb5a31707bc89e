import pytest
import pytest_asyncio

from testbed.harness import free_port
from testbed.identity_provider import PEOPLE, running_identity_provider

PRICED = {"chat": {"price": {"input": 100_000, "output": 200_000}}}  # a scripted answer then costs 1.6
TEAMS = [{"name": "research"}, {"name": "sales"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_provider(tmp_path_factory):
    async with running_identity_provider(tmp_path_factory.mktemp("provider"), "http://127.0.0.1") as provider:
        yield provider


@pytest.fixture
def provider(shared_provider):
    shared_provider.set_people(PEOPLE)
    return shared_provider


@pytest.fixture
async def own_provider(tmp_path):
    """For a gateway that listens at its `public_url`."""
    async with running_identity_provider(tmp_path, f"http://127.0.0.1:{free_port()}") as provider:
        yield provider


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
def start(start_gateway, upstream):
    def start(sso, **settings):
        keys = [{"name": "root", "key": "sk-root", "roles": ["admin"]}, {"name": "app", "key": "sk-app"}]
        return start_gateway(upstream.config(models=PRICED), **{"teams": TEAMS, "keys": keys, "sso": sso} | settings)

    return start


@pytest.fixture(params=["sqlite", "postgres"])
def audit(request):
    database = {"database": request.getfixturevalue("postgres_url")} if request.param == "postgres" else {}
    return {"seal_key": "a seal's key that is long enough to be taken"} | database
