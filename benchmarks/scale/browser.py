"""The dashboard in Chromium."""

import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from benchmarks.scale.rig import KEY, Rig
from rollyard.schemas.errors import RollyardError

if TYPE_CHECKING:
    from playwright.async_api import Page

_LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
# Looks at every change of the page, since Playwright's own waits look only now and then.
SHOWS = """([wanted, unwanted]) => new Promise((resolve) => {
  const look = () => {
    const text = document.body.textContent;
    if (text.includes(wanted) && !(unwanted && text.includes(unwanted))) requestAnimationFrame(resolve);
  };
  new MutationObserver(look).observe(document.body, { childList: true, subtree: true });
  look();
})"""


@asynccontextmanager
async def open_page(rig: Rig) -> AsyncIterator["Page"]:
    """A tab that has the server's key."""
    from playwright.async_api import async_playwright

    if not (program := shutil.which("chromium")):
        raise RollyardError("this part needs chromium on the PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_LOOPBACK_ONLY)
        page = await browser.new_page(base_url=f"{rig.url}/ui/")
        await time_to_show(page, f"?key={KEY}", "Mean reward")
        yield page


async def time_to_show(page: "Page", link: str, text: str) -> float:
    """Milliseconds from an empty tab until the text is drawn."""
    await page.goto("about:blank")
    started = time.monotonic()
    await page.goto(f"#/{link}")
    await page.evaluate(SHOWS, [text, ""])
    return 1000 * (time.monotonic() - started)
