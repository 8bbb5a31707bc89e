"""Signature Version 4, which a role may always use. A policy can forbid Bedrock's bearer tokens."""

import os
import re

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import NoCredentialsError
from botocore.session import Session
from yarl import URL

from gateway.upstreams.clouds import Signer

# Also matches within the name of a VPC endpoint.
_SERVICE_AND_REGION = re.compile(
    r"(bedrock-mantle|aws-external-anthropic|bedrock)(?:-runtime)?(?:-fips)?\.([a-z]{2}(?:-[a-z]+)+-\d+)\."
)


def find_signer() -> Signer:
    session = Session()
    if (credentials := session.get_credentials()) is None:
        raise NoCredentialsError
    own_region = os.environ.get("AWS_REGION") or session.get_config_variable("region")

    def sign(method: str, url: URL, body: bytes) -> dict[str, str]:
        named = _SERVICE_AND_REGION.search(url.host or "")
        service, region = named.groups() if named else ("bedrock", own_region)
        if not region:
            raise ValueError("The address names no region, so set AWS_REGION")
        request = AWSRequest(method, str(url), data=body)
        SigV4Auth(credentials.get_frozen_credentials(), service, region).add_auth(request)
        return dict(request.headers)

    return sign
