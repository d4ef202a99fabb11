"""Drives the web console in headless Chromium."""

import contextlib
import re

from playwright.sync_api import expect, sync_playwright

from testkit.programs import find_program

TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"))


class Console:
    """Opens the console's page, as a context manager that checks the session when it exits.

    The check fails on any request to another server, and on any message in the browser's log except the
    failed loads that the regular expression `excuse` matches.
    """

    def __init__(self, browser, url, excuse=None, **options):
        self._url, self._excuse = url, excuse
        self.page = browser.new_page(**{"viewport": {"width": 1440, "height": 900}} | options)
        self.page.set_default_timeout(TIMEOUT_MS)
        self.requests, self.errors = [], []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", lambda message: self.errors.append(message.text))

    def __enter__(self):
        self.response = self.page.goto(self._url)
        return self

    def __exit__(self, kind, *_):
        self.page.close()
        excused = re.compile(f"Failed to load resource: .*({self._excuse})") if self._excuse else None
        assert [error for error in self.errors if not (excused and excused.match(error))] == []
        assert [r.url for r in self.requests if not r.url.startswith((f"{self._url}/", "data:"))] == []

    def __call__(self, selector, **filters):
        return self.page.locator(selector, **filters)

    def dial(self, name):
        return self(f'.dial[data-id="{name}"]')

    def unlock(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def send(self, text):
        self("#prompt").fill(text)
        self("#prompt").press("Enter")

    def chat(self, text):
        """Send a message, wait for the whole answer, and return the answer's element."""
        answer = self(".answer").nth(self(".answer").count())
        self.send(text)
        expect(answer).to_be_visible()
        expect(answer).not_to_have_attribute("aria-busy", "true")
        return answer
