"""What an upstream's address says about its prices."""

import re
from urllib.parse import urlsplit

from gateway.config.addresses import is_loopback
from gateway.config.schema import Config, Upstream

REGION_FACTOR = 1.1  # what providers add for keeping a request within one region

# By the catalogue's name for each provider.
_HOSTS = {
    "anthropic": r"api\.anthropic\.com|aws-external-anthropic\.[\w-]+\.api\.aws|claude\.googleapis\.com",
    "aws": r"bedrock-runtime\.[\w-]+\.amazonaws\.com|bedrock-mantle\.[\w-]+\.api\.aws",
    "azure": r"[\w-]+\.(openai|services\.ai|cognitiveservices)\.azure\.com",
    "cerebras": r"api\.cerebras\.ai",
    "cohere": r"api\.cohere\.(ai|com)",
    "deepseek": r"api\.deepseek\.com",
    "fireworks": r"api\.fireworks\.ai",
    "google": r"(generativelanguage|([\w-]+-)?aiplatform(\.\w+\.rep)?)\.googleapis\.com",
    "groq": r"api\.groq\.com",
    "mistral": r"api\.mistral\.ai",
    "moonshotai": r"api\.moonshot\.ai",
    "openai": r"(\w+\.)?api\.openai\.com",
    "openrouter": r"openrouter\.ai",
    "perplexity": r"api\.perplexity\.ai",
    "together": r"api\.together\.(ai|xyz)",
    "voyageai": r"api\.voyageai\.com",
    "x-ai": r"api\.x\.ai",
}
# Addresses, and the models that cost more there than is listed. Bedrock's regions are in its models' names.
_REGIONAL = {
    r"https://(us|eu)\.api\.openai\.com": r"gpt-(5\.[4-9]|[6-9])",
    r".*/projects/[^/]+/locations/(?!global\b)": r"(anthropic/)?claude",
}


def catalogue_of(upstream: Upstream) -> str | None:
    """The provider whose list prices apply."""
    if upstream.catalogue is not None:
        return upstream.catalogue or None
    host = urlsplit(upstream.url or "").hostname or ""
    if is_loopback(host):
        return None
    return next((provider for provider, hosts in _HOSTS.items() if re.fullmatch(hosts, host)), None)


def catalogues_of(config: Config) -> set[str]:
    return set(filter(None, map(catalogue_of, config.upstreams)))


def is_regional(upstream: Upstream, model: str) -> bool:
    return any(
        re.match(address, upstream.url or "") and re.match(models, model.lower())
        for address, models in _REGIONAL.items()
    )
