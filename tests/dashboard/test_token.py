from concurrent.futures import ThreadPoolExecutor

import pytest

from loopstop.config import ConfigError, Options, load
from loopstop.dashboard.token import admin_token
from tests.admin import visitor


@pytest.fixture
def file(tmp_path):
    return tmp_path / "token"


def token_in(file):
    return admin_token(load(Options(overrides={"dashboard": {"token_file": str(file)}})))


async def test_the_first_start_makes_a_token_that_only_its_owner_can_read(start_proxy, tmp_path):
    file = tmp_path / "new folder" / "token"
    await start_proxy(dashboard={"token_file": str(file)})

    assert file.stat().st_mode & 0o777 == 0o600
    assert len(file.read_text()) > 40


def test_workers_that_start_together_agree_on_one(file):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(token_in, [file] * 8))) == 1
    assert list(file.parent.iterdir()) == [file]


def test_a_token_saved_by_an_editor_is_read_and_made_private(file):
    file.write_bytes(b"\xef\xbb\xbfa-token-of-my-own-choice\r\n\r\n")
    file.chmod(0o644)

    assert token_in(file) == "a-token-of-my-own-choice"
    assert file.stat().st_mode & 0o777 == 0o600


async def test_an_empty_file_closes_the_dashboard_and_not_the_proxy(file, start_proxy, make_agent):
    file.write_text("\n")
    proxy = await start_proxy(dashboard={"token_file": str(file)})

    async with visitor(proxy, headers={"authorization": "Bearer"}) as client:
        assert (await client.get("/api/runs")).status_code == 503
        assert (await client.get("/sign-in?token=")).status_code == 503
    assert (await make_agent(proxy).run()).action == "pass"
    with pytest.raises(ConfigError, match="16 characters"):
        token_in(file)


async def test_a_token_too_short_to_be_one_refuses_no_request(file, start_proxy, make_agent):
    file.write_text("test\n")
    proxy = await start_proxy(dashboard={"token_file": str(file)})

    assert (await make_agent(proxy, key="test").run()).action == "pass"
