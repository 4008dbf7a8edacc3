"""The overview is green only when it should be, in a browser that is left open on it."""

import time
from threading import Event

import numpy as np
from playwright.sync_api import expect

from stream_calib.console import measurements, model_pages
from stream_calib.engine.healing import Sweep
from stream_calib.times import wall_clock
from stream_calib.topics.inputs import InputProcessor
from tests.support.console import running_console, walk
from tests.support.site import BOTH, PRIOR, REGISTRY, both

PATIENCE = 90_000


def test_through_a_backlog_a_slow_healing_a_stop_and_an_expiry(site, page, monkeypatch):
    may_read, may_heal = Event(), Event()
    process, next_pairs = InputProcessor.__call__, Sweep.next_pairs

    def held_process(*arguments, **options):
        assert may_read.wait(120)
        return process(*arguments, **options)

    def held_pairs(*arguments):
        if may_heal.is_set():
            return next_pairs(*arguments)
        time.sleep(0.02)
        return np.zeros(0, np.uint64), arguments[-1]

    def shows(state):
        expect(page.locator(".badge.verdict")).to_have_text(state, timeout=PATIENCE)

    monkeypatch.setattr(InputProcessor, "__call__", held_process)
    monkeypatch.setattr(Sweep, "next_pairs", held_pairs)
    site.configure(join={"cut_interval": "200ms"}, worker={"stuck_after": "5m"})
    site.publish(REGISTRY | {"segments": [{"name": "all", "inputs": BOTH, "max_age": "1h"}]})
    site.send([each for n in range(50) for each in both(f"c{n}", (n + 1) / 51, wall_clock())])
    may_heal.set()

    with running_console(site.settings) as console:
        with site.running():
            console.wait_for("Catching up")
            page.goto(console.url)
            shows("Catching up")
            assert "spelt" not in page.inner_text("main")
            may_read.set()
            console.wait_for('"size":50', "/api/segments")

            may_heal.clear()
            site.publish({"calibrations": [PRIOR | {"model": "purchase", "original_rate": 0.05}]})
            console.wait_for("Healing 1 segment")
            found = walk(page, console, "healing", ["/models/purchase?raw=0.5"])
            assert {each.status for each in found.values()} == {200}
            assert "0 of 2 partitions have been brought under version 2" in found["/"].text
            assert "0.0500, or 5%" in found["/models/purchase?raw=0.5"].text

            # From here on, nobody touches the browser.
            monkeypatch.setattr(model_pages, "REFRESH_SECONDS", 1)
            page.goto(console.url)
            shows("Healing")
            may_heal.set()
            shows("Healthy")
        expect(page.locator("main")).to_contain_text("No worker is running", timeout=PATIENCE)

        monkeypatch.setattr(measurements, "wall_clock", lambda: wall_clock() + 7_200_000)
        shows("Not healthy")
        expect(page.locator(".problem").first).to_contain_text(
            "Expired members are still targetedThe scores of 50 members of all have expired."
        )
        assert console.json("/api/segments")[0]["size"] == 0
