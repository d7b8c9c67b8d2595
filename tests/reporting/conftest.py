import shutil

import pytest


@pytest.fixture(scope="module")
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        tab = browser.new_page()
        tab.set_default_timeout(15_000)
        yield tab
        browser.close()


@pytest.fixture
def page(tab):
    """At a laptop's size. A test that uses it also fails on a console error or a network request."""
    from tests.reporting.browser import LAPTOP

    trouble = []
    listeners = {
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error.stack),
        "request": lambda request: request.is_navigation_request() or trouble.append(request.url),
    }
    tab.goto("about:blank")
    tab.set_viewport_size(LAPTOP)
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not trouble
