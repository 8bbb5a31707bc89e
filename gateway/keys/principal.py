"""Who a request is from."""

from msgspec import Struct

from gateway.audit.ownership import Owner
from gateway.config.schema import Key


class PersonalKey(Key, frozen=True, kw_only=True):
    """One that a person made, or what stands for their token. Its calls are theirs, whoever the client names."""

    owner: str
    label: str = ""
    latest_expiry: str | None = None  # one that someone else set, which its owner can only bring forward
    signed_in_at: float = 0  # its owner's last sign-in, in seconds since the epoch


class Principal(Struct, frozen=True):
    key: Key | None = None  # None on a gateway without keys
    digest: str = ""  # of the secret that was shown; a key can have several, and a token has none
    since: str | None = None  # as in `Owner`

    @property
    def key_name(self) -> str | None:
        return self.key.name if self.key else None

    @property
    def person(self) -> str | None:
        return self.key.owner if isinstance(self.key, PersonalKey) else None

    @property
    def owner(self) -> Owner:
        """Whose stored things it opens. People share the key name `sso`, so never go by `key_name` for that."""
        if isinstance(key := self.key, PersonalKey) and key.owner:
            return Owner(person=key.owner)
        return Owner(key.name if key else None, None, self.since)


ANONYMOUS = Principal()
