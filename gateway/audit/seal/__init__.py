"""The seal, by which the log proves itself. docs/reference/seal.md has the format.

Whoever writes a row gives it a tag (proving.py). Rows with a true tag join the chain (sealing.py). Whoever deletes
adds a link that says so (removals.py). This file alone is imported without `audit.seal_key`.
"""

from typing import Literal

from gateway.core.errors import UserError

# What `erase` does; retention of content; retention of whole requests.
Removal = Literal["erased", "pruned", "deleted"]

KEY_VARIABLE = "GATEWAY_SEAL_KEY"


class KeyNeeded(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The log is sealed, and nothing was changed: writing to it needs its key. Set `audit.seal_key`, or for a"
            f" command the variable {KEY_VARIABLE}."
        )
