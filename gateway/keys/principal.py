"""Who a request is from."""

from msgspec import Struct

from gateway.config.schema import Key
from gateway.core.errors import ApiError


class Principal(Struct, frozen=True):
    key: Key | None = None  # None on a gateway without keys
    digest: str = ""  # of the secret that was shown; a key can have several

    @property
    def key_name(self) -> str | None:
        return self.key.name if self.key else None

    def require_role(self, *roles: str) -> None:
        """Any one of them. A gateway without keys has no roles, and asks for none."""
        if self.key and not any(role in self.key.roles for role in roles):
            names = " or ".join(f"`{role}`" for role in roles)
            raise ApiError(403, f"This key needs the {names} role", "role_required")


ANONYMOUS = Principal()


def is_admin(key: Key | None) -> bool:
    """Who may open the dashboard, change keys, and cancel anyone's request."""
    return key is not None and "admin" in key.roles
