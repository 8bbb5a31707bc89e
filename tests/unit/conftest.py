from contextlib import closing

import pytest

from tests.support.audit_log import Log


@pytest.fixture
def log(tmp_path):
    """An empty SQLite log."""
    with closing(Log(tmp_path)) as opened:
        yield opened
