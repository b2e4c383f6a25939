"""Where requests would go. Nothing is sent."""

import pytest

from loopstop.dialects.quirks import quirks_of
from loopstop.engine.caller import Caller
from loopstop.engine.errors import DeniedError
from loopstop.guard.policy import BALANCED
from loopstop.proxy.routing.routes import destination

CHAT = "/v1/chat/completions"
AZURE_CHAT = "/openai/deployments/bot/chat/completions"
OWN = Caller("hash", "", BALANCED)
ISSUED = Caller("hash", "ci", BALANCED, issued=True)
ANTHROPIC = {"x-api-key": "sk-ant-api03-marker", "anthropic-version": "2023-06-01"}
HOLDING = """
upstreams.openai.key_env = "HELD_OPENAI"
upstreams.azure = { url = "https://team.openai.azure.com", key_env = "HELD_AZURE" }
upstreams.local.url = "http://127.0.0.1:1/v1"
upstreams.gateway = { url = "http://127.0.0.1:2/v1", key_env = "HELD_AZURE", key_header = "X-Token" }
upstreams.mixed_up = { url = "https://api.groq.com", key_env = "HELD_OPENAI" }
"""


@pytest.fixture
def holding(configure, monkeypatch):
    monkeypatch.setenv("HELD_OPENAI", "sk-proj-held")
    monkeypatch.setenv("HELD_AZURE", "azure-held")
    return configure(HOLDING)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def route(config, target=CHAT, headers=None, caller=OWN, method="POST"):
    path, _, query = target.partition("?")
    return destination(config, caller, path, query, headers or {}, method)


def denial(*arguments, **keywords):
    with pytest.raises(DeniedError) as raised:
        route(*arguments, **keywords)
    assert "marker" not in raised.value.message
    return raised.value


@pytest.mark.parametrize(
    ("target", "headers", "url"),
    [
        (CHAT, bearer("sk-proj-marker"), "https://api.openai.com/v1/chat/completions"),
        ("/responses", bearer("sk-" + "a" * 20 + "T3BlbkFJ" + "a" * 20), "https://api.openai.com/v1/responses"),
        ("/v1/threads/t/messages", {}, "https://api.openai.com/v1/threads/t/messages"),
        ("/v1/models", bearer("sk-svcacct-marker"), "https://api.openai.com/v1/models"),
        ("/v1/models?limit=5", ANTHROPIC, "https://api.anthropic.com/v1/models?limit=5"),
        ("/messages", ANTHROPIC, "https://api.anthropic.com/v1/messages"),
        ("/v1/messages/count_tokens", bearer("sk-ant-oat01-x"), "https://api.anthropic.com/v1/messages/count_tokens"),
    ],
)
def test_by_default_each_style_goes_to_its_provider_with_the_clients_key(configure, target, headers, url):
    found = route(configure(), target, headers)
    assert (found.url, found.credentials) == (url, None)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", AZURE_CHAT])
@pytest.mark.parametrize(
    "key",
    ["sk-or-v1-marker", "gsk_marker", "xai-marker", "AIzamarker", "sk-" + "0f" * 16, "sk-" + "Ab3" * 16, "marker" * 5],
)
def test_another_providers_key_never_reaches_a_default_provider(configure, path, key):
    for headers in (bearer(key), {"x-api-key": key}, {"api-key": key}):
        assert "--upstream" in denial(configure(), path, headers).message


def test_openai_and_anthropic_never_get_each_others_keys(configure):
    assert denial(configure(), CHAT, bearer("sk-ant-marker")).status == 401
    assert denial(configure(), "/v1/messages", {"x-api-key": "sk-proj-marker"}).status == 401
    assert denial(configure(upstream="https://api.openai.com/v1"), "/v1/messages", ANTHROPIC).status == 401
    split = configure(upstream="http://127.0.0.1:1/v1", anthropic_upstream="http://127.0.0.1:2")
    assert denial(split, CHAT, bearer("sk-ant-marker")).status == 401
    assert denial(split, "/v1/messages", {"x-api-key": "sk-proj-marker"}).status == 401


def test_the_message_says_where_a_recognised_key_belongs(configure):
    assert denial(configure(), CHAT, bearer("gsk_marker")).message.endswith("--upstream https://api.groq.com/openai/v1")


def test_a_second_key_that_an_sdk_found_in_the_environment_stays_behind(configure):
    config = configure(upstream="https://openrouter.ai/api/v1")
    assert route(config, "/v1/messages", ANTHROPIC | bearer("sk-or-1")).credentials == bearer("sk-or-1")


def test_a_chosen_upstream_gets_all_traffic_unless_anthropic_has_its_own(configure):
    one = configure(upstream="http://127.0.0.1:1/v1")
    two = configure(upstream="http://127.0.0.1:1/v1", anthropic_upstream="http://127.0.0.1:2")
    assert route(one, "/v1/messages", ANTHROPIC).url == "http://127.0.0.1:1/v1/messages"
    assert route(two, "/v1/messages", ANTHROPIC).url == "http://127.0.0.1:2/v1/messages"
    assert route(two, CHAT, bearer("anything")).url == "http://127.0.0.1:1/v1/chat/completions"
    assert route(configure(upstream="https://api.openai.com"), CHAT, bearer("anything")).credentials is None


@pytest.mark.parametrize(
    ("base", "target", "sent"),
    [
        ("/v1", CHAT, CHAT),
        ("/v1/", "/chat/completions", CHAT),
        ("", CHAT, CHAT),
        ("", "/chat/completions", "/chat/completions"),
        ("", "/messages", "/v1/messages"),
        ("/api/v1", CHAT, "/api/v1/chat/completions"),
        ("/api/v1", "/api/v1/models", "/api/v1/models"),
        ("/v1beta/openai/", CHAT, "/v1beta/openai/chat/completions"),
        ("/v1beta/openai", "/v1beta/models/m:generateContent", "/v1beta/models/m:generateContent"),
        ("/v1beta/openai", "/upload/v1beta/files", "/upload/v1beta/files"),
        ("/v1beta/openai", "/v1/models", "/v1beta/openai/models"),
        ("/api/paas/v4", "/chat/completions", "/api/paas/v4/chat/completions"),
        ("/anthropic", "/v1/messages?beta=true", "/anthropic/v1/messages?beta=true"),
        ("/v1", "/v1beta/models", "/v1beta/models"),
        ("/v1", "/v1/files/a%2Fb?z=1&a=%20", "/v1/files/a%2Fb?z=1&a=%20"),
        ("/v1?tenant=a", f"{CHAT}?x=1", f"{CHAT}?tenant=a&x=1"),
        ("", f"{AZURE_CHAT}?api-version=1", f"{AZURE_CHAT}?api-version=1"),
        ("/openai/v1", f"{AZURE_CHAT}?api-version=1", f"{AZURE_CHAT}?api-version=1"),
        ("/gateway/openai?api-version=0", "/openai/responses?api-version=1", "/gateway/openai/responses?api-version=1"),
        ("/openai/deployments/bot?api-version=0", CHAT, f"{AZURE_CHAT}?api-version=0"),
    ],
)
def test_the_clients_path_is_joined_to_the_base_url(configure, base, target, sent):
    assert route(configure(upstream=f"http://[::1]:1{base}"), target).url == f"http://[::1]:1{sent}"


@pytest.mark.parametrize(
    "path",
    ["/v1/../admin", "/v1/%2e%2E/admin", "/v1/a/.", "/v1%2f..%2fa", "/v1\\..\\a", "@host/", "/v1/files#/responses"],
)
def test_a_path_that_would_be_resolved_later_is_refused(configure, path):
    assert denial(configure(upstream="http://127.0.0.1:1/v1"), path).status == 400


def test_loopstops_own_secrets_go_nowhere(configure, tmp_path):
    (tmp_path / "token").write_text("admin-marker-of-a-valid-length-0123456789\n")
    config = configure('dashboard.token_file = "token"', upstream="http://127.0.0.1:1/v1")
    assert "admin token" in denial(config, CHAT, bearer("admin-marker-of-a-valid-length-0123456789")).message
    assert "admin token" in denial(config, "/v1/models?token=admin-marker-of-a-valid-length-0123456789").message
    assert denial(config, f"{CHAT}?api-key=lsk-marker").status == 401


@pytest.mark.parametrize(
    ("upstream", "path", "url", "credentials"),
    [
        (None, CHAT, "https://api.openai.com/v1/chat/completions", bearer("sk-proj-held")),
        ("azure", CHAT, "https://team.openai.azure.com/openai/v1/chat/completions", {"api-key": "azure-held"}),
        ("azure", AZURE_CHAT, f"https://team.openai.azure.com{AZURE_CHAT}", {"api-key": "azure-held"}),
        ("azure", "/v1/embeddings", "https://team.openai.azure.com/openai/v1/embeddings", {"api-key": "azure-held"}),
        ("gateway", "/v1/messages", "http://127.0.0.1:2/v1/messages", {"x-token": "azure-held"}),
        ("local", CHAT, "http://127.0.0.1:1/v1/chat/completions", {}),
    ],
)
def test_an_issued_key_is_swapped_for_its_upstreams_own(holding, upstream, path, url, credentials):
    found = route(holding, path, bearer("lsk-1"), Caller("hash", "ci", BALANCED, True, upstream))
    assert (found.url, found.credentials) == (url, credentials)


def test_anthropic_gets_the_held_key_in_the_header_that_the_client_used(configure, monkeypatch):
    monkeypatch.setenv("HELD", "sk-ant-held")
    config = configure('upstreams.anthropic.key_env = "HELD"')
    assert route(config, "/v1/messages", {"x-api-key": "lsk-1"}, ISSUED).credentials == {"x-api-key": "sk-ant-held"}
    assert route(config, "/v1/messages", bearer("lsk-1"), ISSUED).credentials == bearer("sk-ant-held")


def test_a_held_key_is_never_lent_to_a_key_that_was_not_issued(holding):
    assert route(holding, CHAT, bearer("sk-proj-own")).credentials is None
    assert route(holding, CHAT).credentials is None


@pytest.mark.parametrize(
    ("upstream", "path", "code"),
    [(None, "/v1/messages", "no_provider_key"), ("removed", CHAT, "no_upstream"), ("mixed_up", CHAT, "wrong_provider")],
)
def test_an_issued_key_without_a_proper_upstream_falls_back_on_no_other(holding, upstream, path, code):
    assert denial(holding, path, caller=Caller("hash", "ci", BALANCED, True, upstream)).code == code


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/v1/batches"), ("GET", "/v1/files"), ("GET", CHAT), ("POST", "/v1/files%3F/embeddings")],
)
def test_an_issued_key_works_only_where_usage_is_metered(holding, method, path):
    assert denial(holding, path, caller=ISSUED, method=method).code == "unmetered_path"
    assert route(holding, "/v1/responses/resp_1", caller=ISSUED, method="GET").target.host == "api.openai.com"


SIGNED_IN = bearer("e30.e30.c2ln") | {"chatgpt-account-id": "account"}
SUBSCRIBER = Caller("hash", "", BALANCED, account="account", is_subscription=True)


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ("", "https://chatgpt.com/backend-api/codex/responses"),
        ('upstream = "http://127.0.0.1:1/v1"', "http://127.0.0.1:1/v1/responses"),
    ],
)
def test_a_chatgpt_sign_in_goes_to_its_backend_unless_an_upstream_is_set(configure, settings, url):
    found = route(configure(settings), "/v1/responses", SIGNED_IN, SUBSCRIBER)
    assert (found.url, found.credentials) == (url, None)


def test_no_api_key_goes_to_the_chatgpt_backend(configure, holding):
    account = {"chatgpt-account-id": "account"}
    assert route(holding, "/v1/responses", bearer("lsk-1") | account, ISSUED).target.host == "api.openai.com"
    assert route(configure(""), "/v1/responses", bearer("sk-proj-marker") | account).target.host == "api.openai.com"
    assert route(holding, "/v1/responses", SIGNED_IN, SUBSCRIBER).credentials is None


def test_a_providers_quirks_are_looked_up_with_its_port(configure):
    address = route(configure('upstream = "http://localhost:11434/v1"')).target.address
    assert quirks_of(address, "my-model").only_limit_field


GEMINI = "/v1beta/models/m:generateContent"
ON_VERTEX = "/v1beta1/projects/p/locations/{}/publishers/google/models/m:generateContent"
GEMINI_KEY = {"x-goog-api-key": "AIzamarker"}


@pytest.mark.parametrize("settings", ["", 'upstream = "https://openrouter.ai/api/v1"'])
@pytest.mark.parametrize(
    ("target", "headers", "host"),
    [
        (GEMINI, GEMINI_KEY, "generativelanguage"),
        ("/v1/models/m:streamGenerateContent?alt=sse&key=AIzamarker", {}, "generativelanguage"),
        ("/v1/files", {"x-goog-api-key": "AQ.marker"}, "generativelanguage"),
        ("/v1beta1/publishers/google/models/m:generateContent", GEMINI_KEY, "aiplatform"),
        (ON_VERTEX.format("global"), bearer("ya29.marker"), "aiplatform"),
        (ON_VERTEX.format("europe-west4"), bearer("ya29.marker"), "europe-west4-aiplatform"),
    ],
)
def test_a_gemini_request_goes_to_google_unless_a_gateway_is_set(configure, settings, target, headers, host):
    found = route(configure(settings), target, headers)
    assert (found.url, found.credentials) == (f"https://{host}.googleapis.com{target}", None)
    assert route(configure(upstream="http://127.0.0.1:1/v1"), target, headers).url == f"http://127.0.0.1:1{target}"


def test_google_and_other_providers_never_get_each_others_keys(configure):
    assert denial(configure(), GEMINI, {"x-goog-api-key": "sk-proj-marker"}).status == 401
    assert denial(configure(), f"{CHAT}?key=AIzamarker").status == 401
    tied = Caller("hash", "", BALANCED, upstream="openai")
    assert denial(configure(), GEMINI, GEMINI_KEY, tied).status == 401
    assert denial(configure(), f"{GEMINI}?key=AIzamarker", caller=tied).status == 401


@pytest.mark.parametrize("sent", [bearer("lsk-1"), {"x-goog-api-key": "lsk-1"}])
@pytest.mark.parametrize(("held", "header"), [("AIza-held", "x-goog-api-key"), ("ya29.held", "authorization")])
def test_google_gets_a_held_key_in_the_header_for_its_kind(configure, monkeypatch, sent, held, header):
    monkeypatch.setenv("HELD", held)
    found = route(configure('upstreams.google.key_env = "HELD"'), ON_VERTEX.format("global"), sent, ISSUED)
    assert (found.target.host, list(found.credentials)) == ("aiplatform.googleapis.com", [header])
