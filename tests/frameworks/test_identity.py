import pytest

from loopstop.frameworks import error_status, session_name
from tests.frameworks.asking import TEXT, record, request


@pytest.mark.parametrize(
    "header", ["x-loopstop-session", "session-id", "x-opencode-session-id", "x-claude-code-session-id"]
)
def test_a_client_names_its_session_in_a_header(header):
    assert session_name({"accept": "*/*", header: "nightly"}) == "nightly"


def test_the_users_own_name_for_a_session_wins():
    assert session_name({"session-id": "01a2", "x-loopstop-session": "nightly"}) == "nightly"


def test_an_empty_header_names_no_session():
    assert session_name({"x-loopstop-session": ""}) is None


def test_most_clients_get_402():
    assert error_status(request(), {"user-agent": "OpenAI/Python 3"}) == error_status(None, {}) == 402


def test_a_litellm_proxy_gets_400():
    assert error_status(request(), {"x-litellm-user_api_key_hash": "51758ef6"}) == 400


def test_codex_gets_400():
    assert error_status(None, {"originator": "codex_cli_rs"}) == 400


@pytest.mark.parametrize("tools", [None, {"bash": record(command=TEXT)}])
def test_mini_swe_agent_gets_403(tools):
    assert error_status(request(task="End with `echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT`.", tools=tools), {}) == 403


@pytest.mark.parametrize("sent", ["café".encode(), "café".encode("latin-1"), b"caf%C3%A9"])
def test_a_name_is_the_same_however_the_client_encodes_it(sent):
    assert session_name({"x-loopstop-session": sent.decode("latin-1")}) == "café"


@pytest.mark.parametrize("name", ["100%", "a%20b"])
def test_a_percent_sign_that_we_did_not_write_stays(name):
    assert session_name({"x-loopstop-session": name}) == name
