"""The manual against the code."""

import json
import re
import tomllib
from typing import get_args

import pytest
from pydantic import BaseModel
from typer.main import get_command

from stream_calib.cli import app
from stream_calib.events import Reason
from stream_calib.formats.topic_sources import ScoreSource
from stream_calib.settings import Settings, SourceSettings
from stream_calib.times import format_duration
from tests.support.manual import ROOT, blocks, run_page
from tests.support.messages import message

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[bt]*/README.md")]
SECOND_FILES = ("suppressions", "outcomes", "revenue", "priors", "attributes", "ids")
REFERENCE = (ROOT / "docs/reference.md").read_text()


def commands(group, path=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield path + name, command


def settings_keys(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        section = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        if not section:
            is_duration = re.search("parse_(duration|delay)", repr(field.metadata))
            default = format_duration(field.default) if is_duration else field.default
            shown = str(default).lower() if isinstance(default, str | int) else ""
            yield prefix + (field.alias or name), shown
        elif name not in ("suppressions", "outcomes", "attributes"):
            yield from settings_keys(section, f"{name}.")


def test_the_reference_has_every_command_with_its_options():
    table = REFERENCE.partition("| command |")[2].partition("\n\n")[0]
    listed = {
        name.strip(): set(re.findall(r"--[\w-]+", options))
        for name, options in re.findall(r"^\| `([a-z -]+)[^|]*\|([^|]*)\|", table, re.MULTILINE)
    }
    shared = set(re.findall(r"--[\w-]+", REFERENCE.partition("| command |")[0].split("|")[-1]))
    shared |= {f"--{role}{option[1:]}" for option in shared for role in SECOND_FILES}
    assert listed == {
        name: {o for p in command.params for o in p.opts + p.secondary_opts if o[:2] == "--"}
        - shared
        for name, command in commands(get_command(app))
    }


def test_the_reference_has_every_setting_with_its_default():
    table = REFERENCE.partition("| key | default |")[2]
    listed = re.findall(r"^\| `([\w.]+)` \| `?([^`| ]*)", table, re.MULTILINE)
    assert dict(listed) == dict(settings_keys(Settings))


def test_every_reason_of_a_dead_letter_is_explained():
    page = (ROOT / "docs/operations.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", ["README.md", "docs/audiences.md"])
def test_the_commands_run_on_a_real_broker(page, site, kafka, tmp_path):
    environment = {
        "STREAM_CALIB_NAME": site.name,
        "STREAM_CALIB_KAFKA__BOOTSTRAP_SERVERS": kafka.servers,
        "STREAM_CALIB_SOURCES": f'[{{"topic": "{site.source}"}}]',
    }
    run_page(page, tmp_path, environment=environment)


def test_the_source_in_the_readme_is_sound():
    (block,) = blocks("README.md", "toml")
    source = SourceSettings.model_validate(tomllib.loads(block.text)["sources"][0])
    event = json.dumps({"user": {"id": "ann"}, "probs": [0.04, 0.96]}).encode()
    found = ScoreSource(source).read([message(event, timestamp=(1, 1_750_000_000_000))])
    assert not found.rejections
    scores = found.events
    assert (scores.customer_id[0], scores.model[0], scores.score[0]) == (b"ann", b"loyalty", 0.96)
    assert scores.event_time.tolist() == [1_750_000_000_000]
