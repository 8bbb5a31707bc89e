import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def audit(request):
    sealed = {"seal_key": "a seal's key that is long enough to be taken"}
    return sealed | ({"database": request.getfixturevalue("postgres_url")} if request.param == "postgres" else {})
