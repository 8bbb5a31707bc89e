import pytest

from tests.support.stores import AnyLog


@pytest.fixture(params=["sqlite", "postgres"])
async def log(request, tmp_path, postgres):
    """An open log on each engine."""
    opened = await AnyLog(tmp_path / "gateway.db" if request.param == "sqlite" else postgres.create_database()).open()
    yield opened
    await opened.close()
