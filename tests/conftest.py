"""Fixtures for the real parts (Kafka, a Schema Registry, Chromium, the releases) and their use."""

import gc
import logging
import os
import signal
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, settings

from stream_calib.cli import main
from stream_calib.engine.store import index
from tests.support.jvm import SetupError
from tests.support.kafka import Broker
from tests.support.releases import FIRST_RELEASE, LAST_RELEASE, install_released
from tests.support.schema_registry import running_schema_registry

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
# Or each run would number its customers differently, and a seed would not repeat its history.
index._SECRET = np.uint64(0x9E3779B97F4A7C15)

LONGEST_FILES = "outages", "half_a_job", "security", "pages", "campaigns", "replicas", "restoring"
QUICK_FOLDERS = "calibration", "engine", "store", "formats", "mapping", "registry"
THREADS_OF_A_FEW_CLIENTS = 16


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Start one broker for all of pytest-xdist's workers, which inherit the variable."""
    if not os.environ.get("TEST_KAFKA"):
        broker = Broker()
        config.add_cleanup(broker.close)
        try:
            os.environ["TEST_KAFKA"] = broker.start().servers
        except SetupError as error:
            pytest.exit(str(error), returncode=1)


def pytest_collection_modifyitems(items):
    """Keep the cores busy: mix files that wait with files that compute, and end on short ones."""

    def place(item):
        is_long = item.path.stem.removeprefix("test_") in LONGEST_FILES
        file = item.nodeid.partition("::")[0]
        return item.path.parent.name in QUICK_FOLDERS, not is_long, crc32(file.encode())

    items.sort(key=place)


def pytest_collection_finish():
    """Or every full collection of garbage would walk all that the tests have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def without_leftover_clients(monkeypatch):
    """They would go on asking for topics that are gone, and take a tenth of a core.

    A reference cycle may hold them, or the signal handlers of a command that ran in this process.
    """
    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)}
    monkeypatch.setattr(gc, "freeze", lambda: None)  # A worker's command would make them immortal.
    if psutil.Process().num_threads() > THREADS_OF_A_FEW_CLIENTS:
        gc.collect()
    yield
    for each, handler in handlers.items():
        signal.signal(each, handler)


@pytest.fixture(scope="session")
def kafka():
    """A broker that all tests share: use topic names of your own, and leave it running."""
    if servers := os.environ.get("TEST_KAFKA"):
        yield SimpleNamespace(servers=servers)
    else:
        with Broker() as broker:
            yield SimpleNamespace(servers=broker.servers)


@pytest.fixture(scope="session")
def schema_registry():
    """Has `url`; `with schema_registry.outage():` takes it out of reach, and keeps its schemas."""
    with running_schema_registry() as registry:
        yield registry


@pytest.fixture(scope="session")
def released():
    """The first release, in an environment of its own. `releases.TODAY` is its counterpart."""
    return install_released(FIRST_RELEASE)


@pytest.fixture(scope="session")
def last_release():
    return install_released(LAST_RELEASE)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the data in ../shared is absent")
    return folder


@pytest.fixture
def site(kafka, tmp_path):
    """An installation of its own on the shared broker."""
    from tests.support.site import Site

    with closing(Site(kafka.servers, tmp_path)) as site:
        yield site


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run `stream-calib` in this process, in an empty folder, and check its exit status."""
    monkeypatch.chdir(tmp_path)
    # A command's handler would outlive the stream that this test gives it.
    monkeypatch.setattr(logging.getLogger("stream_calib"), "handlers", [])

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["stream-calib", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def saved(tmp_path):
    """Save text or bytes, and give the path."""

    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def page():
    from tests.support.browser import chromium_page

    with chromium_page() as opened:
        yield opened
