"""Where requests for Bedrock and Vertex AI go, and with whose credentials. Only the stand-in is ever sent anything."""

import json
import sys
from datetime import UTC, datetime, timedelta

import anthropic
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from loopstop.config import ConfigError
from loopstop.proxy.routing.keys import new_key, sha256_of
from loopstop.store import issued_keys, opened_store
from loopstop.store.issued_keys import IssuedKey
from tests.provider import stubborn
from tests.provider.clouds import MODELS, require_signature
from tests.proxy.routing.test_routes import ISSUED, bearer, denial, route

BEDROCK = "https://bedrock-runtime.eu-west-1.amazonaws.com"
INVOKE = f"/model/{MODELS['bedrock']}/invoke"
PREDICT = "/v1/projects/team/locations/{}/publishers/anthropic/models/claude-opus-5-5:rawPredict"
ARN = "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-opus-5-5"
HELLO = {"max_tokens": 9, "messages": [{"role": "user", "content": "Hello."}]}


@pytest.fixture(autouse=True)
def _static_credentials(monkeypatch, tmp_path):
    (tmp_path / "aws").write_text(
        "[team]\naws_access_key_id = AKIATEAM\naws_secret_access_key = of-team\naws_session_token = session\n[empty]\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAAMBIENT")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "ambient")
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"):
        monkeypatch.delenv(name, raising=False)


async def issue(proxy):
    async with opened_store(proxy.db) as store:
        await issued_keys.add(store, IssuedKey(sha256_of(key := new_key()), "ci", None, 0.0))
    return key


@pytest.fixture
def signing(start_proxy, provider):
    def start(source="profile:team", **settings):
        own = {"url": provider.url, "aws_credentials": source, "aws_region": "eu-west-1"}
        return start_proxy(upstream="own", upstreams={"own": own}, **settings)

    return start


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("global", "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
        ("us-east5", "us-east5-aiplatform.googleapis.com"),
    ],
)
def test_a_vertex_request_goes_to_its_location_with_googles_token_alone(configure, location, host):
    path = PREDICT.format(location)
    found = route(configure(""), path, bearer("ya29.a") | {"x-api-key": "sk-ant-api03-a", "anthropic-version": "1"})
    assert (found.url, found.credentials) == (f"https://{host}{path}", bearer("ya29.a"))


@pytest.mark.parametrize(
    "settings",
    [
        f'anthropic_upstream = "{BEDROCK}"\nupstream = "http://gateway/v1"',
        f'upstream = "{BEDROCK}/openai/v1"\nanthropic_upstream = "http://gateway"',
    ],
)
def test_a_bedrock_request_goes_to_bedrock(configure, settings):
    config, headers = configure(settings), bearer("ABSKa") | {"anthropic-version": "1"}
    assert route(config, INVOKE, headers).url == BEDROCK + INVOKE
    assert route(config, "/inference-profiles", bearer("ABSKa")).target.host == "bedrock.eu-west-1.amazonaws.com"


@pytest.mark.parametrize(
    ("settings", "path", "key"),
    [
        ("", INVOKE, "opaque"),
        ("", "/v1/messages", "ABSKa"),
        ('upstream = "https://api.openai.com/v1"', "/v1/models", "ya29.a"),
        ('upstream = "https://openrouter.ai/api/v1"', PREDICT.format("us"), "opaque"),
        (f'upstream = "{BEDROCK}"', PREDICT.format("us"), "opaque"),
        ('upstream = "https://aiplatform.googleapis.com"', "/v1/models", "bedrock-api-key-a"),
        (f'anthropic_upstream = "{BEDROCK}"\nupstream = "http://gateway/v1"', "/v1/models", "ABSKa"),
    ],
)
def test_a_clouds_token_reaches_no_other_host(configure, settings, path, key):
    assert "upstream https://" in denial(configure(settings), path, bearer(key)).message


async def test_an_issued_key_is_exchanged_for_the_clouds_token(provider, start_proxy, make_agent, monkeypatch):
    monkeypatch.setenv("HELD", "token")
    proxy = await start_proxy(upstream="own", upstreams={"own": {"url": provider.url, "key_env": "HELD"}})
    key = await issue(proxy)
    for cloud, model in (("bedrock", ARN), ("vertex", MODELS["vertex"])):
        agent = make_agent(proxy, cloud, key=key, model=model, headers={"x-api-key": key})
        assert (await agent.run()).text == "Hello."
        assert (await agent.client.messages.count_tokens(model=model, messages=HELLO["messages"])).input_tokens == 7
    assert {(each.headers["authorization"], each.headers.get("x-api-key")) for each in provider.asked} == {
        ("Bearer token", None)
    }
    assert len(proxy.records) == 2


@pytest.mark.parametrize(
    ("source", "credentials"), [("profile:team", ("AKIATEAM", "of-team")), ("environment", ("AKIAAMBIENT", "ambient"))]
)
async def test_every_request_of_an_issued_key_is_signed_as_it_is_sent(
    provider, signing, make_agent, source, credentials
):
    provider.script, provider.rule = stubborn(), lambda asked: require_signature(asked, *credentials, "eu-west-1")
    proxy = await signing(source)
    key, headers = await issue(proxy), {"x-amz-date": "stale", "x-amzn-bedrock-trace": "ENABLED"}
    last = await make_agent(proxy, "bedrock", stream=True, key=key, model=ARN, headers=headers).run()

    assert "I found nothing." in last.text and provider.asked[-1].notices and provider.opinions
    assert key not in str(provider.asked + provider.opinions)


async def test_credentials_that_expire_are_renewed(provider, signing, make_agent, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[profile printed]\ncredential_process = cat {tmp_path / 'printed'}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def print_key(key):
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        fields = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": "t", "Expiration": soon}
        (tmp_path / "printed").write_text(json.dumps(fields))

    print_key("AKIAFIRST")
    proxy = await signing("profile:printed")
    agent = make_agent(proxy, "bedrock", key=await issue(proxy))
    print_key("AKIASECOND")
    await agent.run()
    require_signature(provider.asked[0], "AKIASECOND", "s", "eu-west-1")

    (tmp_path / "printed").unlink()
    with pytest.raises(anthropic.InternalServerError, match="were not renewed"):
        await agent.run()


async def test_the_key_of_a_client_is_never_exchanged_for_a_signature(provider, signing, make_agent):
    with pytest.raises(anthropic.AuthenticationError):
        await make_agent(await signing(), "bedrock", key="ABSKown").run()
    await make_agent(await signing(unknown_keys="forward"), "bedrock", key="ABSKown").run()
    assert [asked.headers["authorization"] for asked in provider.asked] == ["Bearer ABSKown"]


@pytest.mark.parametrize(
    "path",
    [
        "/v1/messages",
        "/async-invoke",
        f"/guardrail{INVOKE}",
        "/model/a/b/invoke",
        "/model/a%3Fb/invoke",
        "/model/a.b/invoke",
    ],
)
def test_only_a_model_path_whose_cost_is_counted_is_signed(configure, path):
    config = configure(f'upstream = "own"\nupstreams.own = {{ url = "{BEDROCK}", aws_credentials = "environment" }}')
    assert route(config, INVOKE, caller=ISSUED).signer.aws_region == "eu-west-1"
    assert denial(config, path, caller=ISSUED).status == 403


async def test_a_clients_own_signature_is_refused_with_what_to_set(provider, proxy, http):
    request = AWSRequest("POST", proxy.url + INVOKE, data=b"{}")
    SigV4Auth(Credentials("AKIAOWN", "own"), "bedrock", "eu-west-1").add_auth(request)
    answer = await http.post(request.url, headers=dict(request.headers), content=request.data)

    assert answer.status_code == 400
    assert all(setting in answer.json()["message"] for setting in ("AWS_BEARER_TOKEN_BEDROCK", "aws_credentials"))
    assert not provider.asked and not proxy.records


@pytest.mark.parametrize(
    ("url", "more", "words"),
    [
        (BEDROCK, 'aws_credentials = "profile:empty"', "there are no AWS credentials"),
        (BEDROCK, 'aws_credentials = "profile:absent"', "ProfileNotFound"),
        (BEDROCK, 'aws_credentials = "default"', "no source of credentials"),
        (BEDROCK, 'aws_credentials = "environment"\nkey_env = "KEY"', "has both"),
        ("https://api.openai.com", 'aws_credentials = "environment"', "not meant for api.openai.com"),
        ("https://gateway", 'aws_credentials = "environment"', "aws_region"),
    ],
)
def test_credentials_that_cannot_be_used_are_an_error_and_no_others_stand_in(configure, url, more, words):
    with pytest.raises(ConfigError, match=words):
        configure(f'[upstreams.own]\nurl = "{url}"\n{more}')


def test_without_the_extra_only_signing_fails(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.credentials", None)
    assert configure(f'upstream = "{BEDROCK}"').upstream.provider == "aws"
    with pytest.raises(ConfigError, match='the "aws" extra'):
        configure(f'upstreams.own = {{ url = "{BEDROCK}", aws_credentials = "environment" }}')
