"""An Entra token for Azure's models, OpenAI's and Claude alike."""

from azure.identity import DefaultAzureCredential, get_bearer_token_provider

from gateway.upstreams.clouds import LOOKUP_SECONDS, Signer


def find_signer() -> Signer:
    credential = DefaultAzureCredential(connection_timeout=LOOKUP_SECONDS, read_timeout=LOOKUP_SECONDS)
    token = get_bearer_token_provider(credential, "https://ai.azure.com/.default")
    return lambda method, url, body: {"Authorization": f"Bearer {token()}"}
