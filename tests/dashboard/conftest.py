"""Real Chromium. A script's error, a breach of the page's policy or a foreign request fails."""

import shutil
from contextlib import asynccontextmanager

import pytest


@pytest.fixture
async def browser():
    from playwright.async_api import async_playwright, expect

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "this needs Chromium; run deploy/dev test --browser"
    expect.set_options(timeout=30_000)
    async with async_playwright() as driver:
        running = await driver.chromium.launch(executable_path=program)
        yield running
        await running.close()


@pytest.fixture
def visiting(browser):
    @asynccontextmanager
    async def visit(url, **options):
        page, faults = await browser.new_page(**options), []
        home = url.partition("#")[0]
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on(
            "console", lambda said: "Content Security" in said.text and faults.append(said.text)
        )
        page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
        await page.goto(url)
        try:
            yield page
        finally:
            await page.close()
            assert faults == []

    return visit
