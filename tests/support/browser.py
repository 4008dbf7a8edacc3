"""The system's Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_BROWSERS = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
"""The first takes half the CPU of the others."""


@contextmanager
def chromium_page():
    names = [os.environ.get("CHROMIUM"), *_BROWSERS]
    path = next(filter(None, map(shutil.which, filter(None, names))), None)
    if path is None:
        raise RuntimeError("Install Chromium, or put its path in $CHROMIUM.")
    # Playwright keeps an event loop running in this thread, so it must not outlast one test.
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic"]
        with playwright.chromium.launch(executable_path=path, args=arguments) as browser:
            yield browser.new_page(viewport={"width": 1280, "height": 900})
