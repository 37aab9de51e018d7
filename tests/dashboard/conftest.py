import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.async_api import async_playwright, expect
from playwright.sync_api import sync_playwright

from rollyard.common.viewer import viewer_key
from tests.support.servers import ADMIN_KEY, free_port

# No name resolves, so the browser itself calls nobody either.
LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def chromium_url():
    """One browser for all the tests. It is started from a thread, since each test has an event loop of its own."""
    if not (program := os.environ.get("ROLLYARD_TEST_CHROMIUM") or shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH, and ROLLYARD_TEST_CHROMIUM is not set")
    port = free_port()
    arguments = [*LOOPBACK_ONLY, f"--remote-debugging-port={port}"]
    with ThreadPoolExecutor(1) as thread:
        playwright = thread.submit(sync_playwright().start).result()
        try:
            thread.submit(playwright.chromium.launch, executable_path=program, args=arguments).result()
            yield f"http://127.0.0.1:{port}"
        finally:
            thread.submit(playwright.stop).result()


@pytest.fixture
async def page(shared_server, chromium_url):
    """Fails its test for a script's error, a breach of the content policy, a dialog, or a request to another host."""
    wrong = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium_url)
        page = await browser.new_page(base_url=f"{shared_server.url}/ui/", viewport={"width": 1400, "height": 900})
        page.on("pageerror", lambda error: wrong.append(error))
        page.on("dialog", lambda dialog: wrong.append(dialog))
        page.on("console", lambda said: "Failed to load" in said.text or wrong.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(shared_server.url) or wrong.append(sent.url))
        yield page
        await browser.close()
    assert wrong == []


@pytest.fixture
async def unlocked(page):
    await page.goto(f"#/?key={viewer_key(ADMIN_KEY)}")
    await expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    return page
