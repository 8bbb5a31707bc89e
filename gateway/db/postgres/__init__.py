"""The log in PostgreSQL, which several gateways can share."""

from importlib.util import find_spec

from gateway.core.errors import UserError

if not find_spec("psycopg"):
    raise UserError("A log in PostgreSQL needs the `postgres` extra: pip install 'llm-audit-gateway[postgres]'")
