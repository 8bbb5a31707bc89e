"""The keys that clients may use."""

from typing import NamedTuple

from gateway.config.schema import Config, Key, key_digest


class Credential(NamedTuple):
    key: Key
    digest: str  # of the secret that was shown; a key can have several


class Keyring:
    def __init__(self, config: Config) -> None:
        self.configure(config)

    def configure(self, config: Config) -> None:
        # Said outright, so that having no key at the moment can never mean that anyone may ask.
        self.is_required = config.keys is not None
        self._by_digest = {digest: key for key in config.keys or () for digest in key.digests}

    def find(self, secret: str) -> Credential | None:
        # Digests are compared, not secrets, so the time that a lookup takes tells nothing useful.
        key = self._by_digest.get(digest := key_digest(secret))
        return Credential(key, digest) if key else None

    def by_digest(self, digest: str) -> Key | None:
        return self._by_digest.get(digest)
