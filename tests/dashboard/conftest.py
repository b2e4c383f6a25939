import os
import shutil

import pytest

from loopstop.store import open_store
from tests.admin import token, visitor


@pytest.fixture
async def past(proxy):
    """The proxy's store, to write made-up runs into."""
    store = await open_store(proxy.db)
    yield store
    await store.close()


@pytest.fixture
async def stranger(proxy):
    async with visitor(proxy) as client:
        yield client


@pytest.fixture
async def operator(proxy):
    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as client:
        yield client


@pytest.fixture
async def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    async with pytest.importorskip("playwright.async_api").async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page = await browser.new_page()
        page.set_default_timeout(20_000)
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
        await browser.close()
    assert not faults


@pytest.fixture
def visit(page):
    """`await visit(proxy, "/runs")` opens that page, signed in, and gives the text of its main part."""
    signed_in = False

    async def visit(proxy, path=""):
        nonlocal signed_in
        if not signed_in:  # a cookie holds for every port, and so for each of a test's proxies
            signed_in = await page.request.get(f"{proxy.url}/loopstop/sign-in?token={token()}", max_redirects=0)
        await page.goto(f"{proxy.url}/loopstop{path}")
        return await page.locator("main").inner_text()

    return visit
