"""What `audit.database` and `--database` take."""

import pytest

from gateway.config.database import parse_database


@pytest.mark.parametrize(
    "text", ["host=db password=secret", "postgresql:/u:secret@h/d", '"postgresql://u:secret@h/d"', "u:secret@h:5432/d"]
)
def test_a_mistyped_url_is_no_file_name(text):
    with pytest.raises(ValueError, match="must be a path"):
        parse_database(text)


@pytest.mark.parametrize("text", ["gateway.db", "logs/postgres.db", "/srv/ann@work/log 2026:1.db"])
def test_a_path_is_a_file(text):
    assert str(parse_database(text)) == text
