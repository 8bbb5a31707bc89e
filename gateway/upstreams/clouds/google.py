"""An access token from Google's application default credentials."""

from functools import partial

import google.auth
from google.auth.credentials import TokenState
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request
from yarl import URL

from gateway.upstreams.clouds import LOOKUP_SECONDS, Signer


def find_signer() -> Signer:
    credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
    transport = partial(Request(), timeout=LOOKUP_SECONDS)

    def sign(method: str, url: URL, body: bytes) -> dict[str, str]:
        # The library's `before_request` would also start look-ups of its own, at another of Google's hosts.
        if credentials.token_state is not TokenState.FRESH:
            try:
                credentials.refresh(transport)
            except GoogleAuthError:
                if credentials.token_state is TokenState.INVALID:  # otherwise the old one still has minutes left
                    raise
        headers: dict[str, str] = {}
        credentials.apply(headers)
        return {name.title(): value for name, value in headers.items()}

    return sign
