import pytest

from tests.support.stores import AnyLog


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, tmp_path):
    """A place for a gateway's log, on each engine."""
    return AnyLog(request.getfixturevalue("postgres_url") if request.param == "postgres" else tmp_path / "log.db")
