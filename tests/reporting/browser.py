"""What the tests in headless Chromium share. Their `page` is in conftest.py."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 740}
ROWS, CURRENT = "#browser tbody tr", "#browser [aria-current=true]"


def column(page, name):
    return page.locator(f"td.of-{name}").all_text_contents()


def lacking(text, *phrases):
    return [phrase for phrase in phrases if phrase not in text]


def in_sight(page, selector):
    """Whether it is what one sees at its own middle."""
    return page.locator(selector).evaluate("""one => {
        const box = one.getBoundingClientRect();
        return one.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")


def too_wide(page):
    """The parts of the page that would have to be scrolled sideways."""
    return page.locator("html, .scrolls:visible, .card:visible").evaluate_all(
        "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.id || one.tagName)"
    )
