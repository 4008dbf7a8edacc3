"""A reader that has gone, as under `head`, and an output that was never open."""

import os
import signal
import subprocess

import pytest

from tests.support.releases import TODAY

# Typer's own printing, a plain print that only fails at exit, and a table by Rich.
COMMANDS = ["--help", "--version", "topics plan"]
SETTINGS = 'name = "n"\nkafka.bootstrap_servers = "127.0.0.1:1"\nsources = [{ topic = "t" }]\n'


@pytest.fixture
def ending(tmp_path):
    (tmp_path / "stream-calib.toml").write_text(SETTINGS)

    def ending(command, **options):
        done = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options)
        return done.returncode, done.stderr

    return ending


@pytest.mark.parametrize("command", COMMANDS)
def test_a_broken_pipe_ends_a_command_in_silence(ending, command):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        assert ending(TODAY.command(*command.split()), stdout=pipe) == (-signal.SIGPIPE, "")


def test_a_command_works_without_standard_output(ending):
    assert ending(["sh", "-c", '"$@" >&-', "sh", *TODAY.command("topics", "plan")]) == (0, "")
