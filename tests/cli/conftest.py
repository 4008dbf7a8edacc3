import logging
import sys
from types import SimpleNamespace

import pytest

from stream_calib.cli import main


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
