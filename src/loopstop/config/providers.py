"""Well-known providers: where they are, and how their keys look."""

import re
from functools import cache

from msgspec import Struct


class Provider(Struct, frozen=True):
    id: str  # as genai-prices names it
    host: str  # a leading dot stands for any name in that domain
    path: str  # of its OpenAI-style API
    key_prefixes: tuple[str, ...] = ()  # only those that no other provider uses
    regional_hosts: str = ""  # a pattern

    @property
    def url(self) -> str:
        return f"https://{self.host}{self.path}"

    def is_at(self, host: str) -> bool:
        if self.regional_hosts:
            return re.fullmatch(self.regional_hosts, host) is not None
        return host == self.host or (self.host[0] == "." and host.endswith(self.host))


OPENAI = Provider("openai", "api.openai.com", "/v1", ("sk-proj-", "sk-svcacct-", "sk-admin-", "sk-None-"))
ANTHROPIC = Provider("anthropic", "api.anthropic.com", "/v1", ("sk-ant-",))
GOOGLE = Provider("google", "generativelanguage.googleapis.com", "/v1beta/openai", ("AIza", "AQ."))
BEDROCK = Provider(
    "aws",
    "bedrock-runtime.REGION.amazonaws.com",
    "",
    ("ABSK", "bedrock-api-key-"),
    r"(.+\.)?bedrock-(runtime|mantle)(-fips)?\.(?P<region>[a-z0-9-]+)\.((vpce\.)?amazonaws\.com|api\.aws)",
)
VERTEX = Provider(
    "google", "aiplatform.googleapis.com", "/v1", ("ya29.",), r"([a-z0-9-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com"
)
AZURE = "azure"
PROVIDERS = (
    OPENAI,
    ANTHROPIC,
    BEDROCK,
    VERTEX,
    Provider(AZURE, ".openai.azure.com", "/openai/v1"),
    Provider(AZURE, ".cognitiveservices.azure.com", "/openai/v1"),
    Provider(AZURE, ".services.ai.azure.com", "/openai/v1"),
    Provider("cerebras", "api.cerebras.ai", "/v1", ("csk-",)),
    Provider("deepseek", "api.deepseek.com", "/v1"),
    Provider("fireworks", "api.fireworks.ai", "/inference/v1", ("fw_",)),
    GOOGLE,
    Provider("groq", "api.groq.com", "/openai/v1", ("gsk_",)),
    Provider("mistral", "api.mistral.ai", "/v1"),
    Provider("moonshotai", "api.moonshot.ai", "/v1"),
    Provider("openrouter", "openrouter.ai", "/api/v1", ("sk-or-",)),
    Provider("perplexity", "api.perplexity.ai", "", ("pplx-",)),
    Provider("together", "api.together.xyz", "/v1", ("tgp_",)),
    Provider("x-ai", "api.x.ai", "/v1", ("xai-",)),
)

_BY_PREFIX = {prefix: provider for provider in PROVIDERS for prefix in provider.key_prefixes}
_PREFIX = re.compile("|".join(map(re.escape, _BY_PREFIX)))
# Other providers copy the shape of OpenAI's old keys, but only OpenAI's contain "OpenAI" in base64.
_IMITATION = re.compile(r"sk-(?!.*T3BlbkFJ)[A-Za-z0-9]{32,}")


@cache
def provider_at(host: str) -> Provider | None:
    return next((provider for provider in PROVIDERS if provider.is_at(host)), None)


def bedrock_region(host: str) -> str:
    found = re.fullmatch(BEDROCK.regional_hosts, host)
    return found["region"] if found else ""


def issuer_of(key: str) -> Provider | None:
    """The provider that a key certainly belongs to."""
    prefix = _PREFIX.match(key)
    return _BY_PREFIX[prefix[0]] if prefix else None


def likely_issuer_of(key: str) -> Provider | None:
    """The same, but a plain "sk-" key counts as OpenAI's unless it has the shape of another provider's."""
    if issuer := issuer_of(key):
        return issuer
    return OPENAI if key.startswith("sk-") and not _IMITATION.fullmatch(key) else None
