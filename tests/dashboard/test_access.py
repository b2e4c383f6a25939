import re
import time
from types import SimpleNamespace

import pytest

from loopstop.config import Options, load
from loopstop.dashboard import access
from tests.admin import ask, token, visitor
from tests.past import add_run


async def sign_in(client):
    return await client.get("/sign-in", params={"token": token()})


@pytest.mark.parametrize("credential", [None, "Bearer sk-test", "Bearer", "Bearer é".encode()])
async def test_without_the_token_an_agent_can_read_and_change_nothing(proxy, stranger, past, credential):
    run = await add_run(past, session="s", name="secret-project", stop="loop")
    described = (await stranger.get("/api/openapi.json")).json()["paths"]
    requests = [(method, path.removeprefix("/loopstop")) for path in described for method in described[path]]
    requests += [("get", page) for page in ("", "/runs", "/runs/{run}", "/runs/1", "/review")]
    requests += [("post", form) for form in ("/sessions/s/stop", "/sessions/s/resume", "/runs/{run}/review")]
    headers = {"origin": proxy.url} | ({"authorization": credential} if credential else {})

    for method, path in requests:
        response = await stranger.request(method, path.format(run=run, session="s"), headers=headers)
        assert response.status_code == 401, path
        assert "secret-project" not in response.text

    session = await ask(proxy, "/sessions/s")
    assert (session["held"], session["stops"]) == (False, 1)


async def test_the_link_trades_the_token_for_a_cookie_that_stays_with_the_dashboard(stranger):
    response = await sign_in(stranger)

    assert (response.status_code, response.headers["location"]) == (303, "/loopstop")
    assert {"httponly", "path=/loopstop", "samesite=lax"} <= set(response.headers["set-cookie"].lower().split("; "))
    assert token() not in response.headers["set-cookie"]
    assert (await stranger.get("/runs")).status_code == 200


async def test_a_wrong_token_is_told_so(stranger):
    response = await stranger.post("/sign-in", data={"token": "guess"})

    assert response.status_code == 401
    assert "not the admin token" in response.text
    assert not stranger.cookies


async def test_deleting_the_file_signs_everyone_out(stranger, operator):
    await sign_in(stranger)
    load(Options()).dashboard.token_file.unlink()

    assert [(await client.get("/runs")).status_code for client in (stranger, operator)] == [401, 401]


@pytest.mark.parametrize(
    ("back", "location"),
    [
        ("/loopstop/runs?status=idle", "/loopstop/runs?status=idle"),
        ("//example.com", "/loopstop"),
        ("/loopstop/\r\nx: y", "/loopstop"),
    ],
)
async def test_a_form_returns_only_to_the_dashboard(stranger, back, location):
    response = await stranger.post("/sign-in", params={"back": back}, data={"token": token()})
    assert response.headers["location"] == location


@pytest.mark.parametrize("origin", [None, "null", "https://example.com", "http://127.0.0.1:1"])
async def test_another_site_cannot_use_the_operators_cookie(proxy, stranger, past, origin):
    await add_run(past, session="s")
    await sign_in(stranger)

    response = await stranger.post("/sessions/s/stop", headers={"origin": origin} if origin else {})

    assert response.status_code == 403
    assert not (await ask(proxy, "/sessions/s"))["held"]


async def test_only_known_host_names_are_served(start_proxy):
    proxy = await start_proxy(dashboard={"hosts": ["Proxy.Internal"], "url": "https://loopstop.example"})
    expected = {"localhost:1": 200, "[::1]:1": 200, "proxy.internal:80": 200, "loopstop.example": 200}
    expected |= {"rebound.example": 403, "localhost.rebound.example": 403, "[": 403}

    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as client:
        assert {host: (await client.get("/runs", headers={"host": host})).status_code for host in expected} == expected


async def test_pages_load_nothing_from_elsewhere_and_cannot_be_framed(operator, past):
    for path in ("", "/runs", f"/runs/{await add_run(past)}", "/review", "/nowhere"):
        response = await operator.get(path)
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        assert response.headers["cache-control"] == "no-store"
        for address in re.findall(r'(?:src|href)="([^"]*)"', response.text):
            assert address.startswith(("/loopstop", "#"))


async def cookie_for(client):
    return (await sign_in(client)).headers["set-cookie"].partition(";")[0]


async def status_with(proxy, cookie):
    async with visitor(proxy, headers={"cookie": cookie}) as client:
        return (await client.get("/api/runs")).status_code


async def test_signing_out_ends_every_cookie_of_that_browser_on_every_replica(proxy, stranger, operator, start_proxy):
    earlier, latest, elsewhere = [await cookie_for(client) for client in (stranger, stranger, operator)]

    await stranger.post("/sign-out", headers={"origin": proxy.url})
    anew = await cookie_for(stranger)

    for each in (proxy, await start_proxy(db=proxy.db)):
        statuses = [await status_with(each, cookie) for cookie in (earlier, latest, elsewhere, anew)]
        assert statuses == [401, 401, 200, 200]


@pytest.mark.parametrize(("days", "status"), [(6.9, 200), (7.1, 401)])
async def test_a_cookie_lasts_a_week_whatever_the_browser_does(proxy, stranger, monkeypatch, days, status):
    cookie = await cookie_for(stranger)
    monkeypatch.setattr(access, "time", SimpleNamespace(time=lambda: time.time() + days * 86_400))

    assert await status_with(proxy, cookie) == status


async def test_a_cookie_cannot_be_altered(proxy, stranger):
    start, expires, signature = (await cookie_for(stranger)).split(".")
    altered = [f"{start}.9{expires}.{signature}", f"{start}0.{expires}.{signature}", start, f"{start}.x.y"]

    assert {await status_with(proxy, cookie) for cookie in altered} == {401}
