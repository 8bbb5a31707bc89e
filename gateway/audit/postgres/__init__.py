"""The audit log in PostgreSQL, which several gateways can share."""

from importlib.util import find_spec

from gateway.core.errors import UserError

if find_spec("asyncpg") is None:
    raise UserError("A log in PostgreSQL needs the `postgres` extra: pip install 'llm-audit-gateway[postgres]'")
