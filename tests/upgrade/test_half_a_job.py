"""A released commit does half of a job, and today's code must finish it."""

import csv
import json
from collections import Counter
from contextlib import contextmanager
from random import Random

import pytest
import tomli_w

from stream_calib.times import parse_iso
from tests.support.promises import fold, history_faults
from tests.support.site import BOTH, PRIOR, TIME, score, wait_until

CUSTOMERS = [f"c{number}" for number in range(300)]
PARTITIONS = 3
# The ranked segments are small enough for their cuts to be exact.
SEGMENTS = [
    {"name": "share", "inputs": BOTH, "top_share": 0.25, "value": 10.0},
    {"name": "few", "inputs": BOTH[:1], "top_n": 40, "emit": "all"},
    {"name": "likely", "inputs": BOTH, "min_probability": 0.01, "max_age": "5200w"},
]
CALIBRATED_FIELDS = "customer_id", "model", "model_version", "event_time", "raw_score"
SEGMENT_FIELDS = "probability", "raw_score", "expected_value", "member", "event_time", "expires_at"
_FROM_CSV = {
    "raw_score": float,
    "probability": float,
    "expected_value": float,
    "member": json.loads,
    "event_time": parse_iso,
    "expires_at": parse_iso,
}


class Job:
    """One installation, worked through the command line of a release."""

    def __init__(self, site, release):
        self.site, self.release = site, release
        self.folder = site.config.parent
        self._events, self._random = [], Random(1)

    def run(self, *arguments):
        return self.release.run(*arguments, cwd=self.folder).stdout

    def publish(self, *calibrations, segments=()):
        entries = {"calibrations": [PRIOR | each for each in calibrations], "segments": segments}
        (self.folder / "entries.toml").write_text(tomli_w.dumps(entries))
        self.run("registry", "publish", "entries.toml")

    def scores(self, count, model, event_time, version="1"):
        """Of that many customers. Many of the scores are tied."""
        return [
            score(customer, model, self._random.randrange(40) / 40, event_time)
            | {"model_version": version}
            for customer in self._random.sample(CUSTOMERS, count)
        ]

    def send(self, events):
        self._events += events
        self.run("send", self._table("part.csv", events))

    def tail(self, output):
        return json_lines(self.run("tail", output, "--from-beginning", "--no-follow"))

    def dead_letters(self):
        return Counter(e["reason"] for e in json_lines(self.run("dead-letters", "list", "--json")))

    def apply(self, version):
        """The calibrated scores and the segment records that a batch gives on all that was sent."""
        out = self.folder / f"applied-{version}"
        opt_outs = self._table("opt-outs.csv", self.site.opt_outs)
        options = "--suppressions", opt_outs, "--registry-version", version, "--out", out
        self.run("apply", self._table("all.csv", self._events), *options)
        return read_table(out / "calibrated.csv"), read_table(out / "segments.csv")

    def _table(self, name, rows):
        with open(self.folder / name, "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        return name


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_table(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [
            {name: _FROM_CSV.get(name, str)(cell) if cell else None for name, cell in row.items()}
            for row in csv.DictReader(file)
        ]


def pick(record, fields):
    return tuple(record[field] for field in fields)


@contextmanager
def join_held_back(site):
    """An open transaction on the shuffle keeps the join from reading what is written after it."""
    producer = site.producer(**{"transactional.id": site.name, "transaction.timeout.ms": 200_000})
    producer.init_transactions()
    producer.begin_transaction()
    for topic, partition in site.cluster.partitions(site.layout.repartition):
        producer.produce(topic, b"", partition=partition)
    assert producer.flush(60) == 0
    yield
    producer.abort_transaction()


def do_the_first_half(job):
    """Leave held scores, opt-outs, cuts, replayed and waiting dead letters, and unjoined scores."""
    site = job.site
    job.publish({"model": "loyalty"}, {"model": "purchase"}, segments=SEGMENTS)
    best = [score(c, each["model"], 0.99, TIME + 5) for c in ("a", "b", "c") for each in BOTH]
    job.send(
        best
        + job.scores(280, "loyalty", TIME)
        + job.scores(280, "purchase", TIME)
        + job.scores(20, "purchase", TIME + 1, version="2")
    )
    site.send_bytes([b"junk"])
    site.opt_out("a", "suppress", TIME + 10)
    site.opt_out("b", "suppress", TIME + 10)
    site.opt_out("c", "erase", TIME + 10)
    job.run("run", "--until-idle")
    assert job.dead_letters() == {"no_calibration": 20, "undecodable": 1}

    job.publish({"model": "purchase", "model_version": "2", "original_rate": 0.2})
    job.run("dead-letters", "replay")
    job.send(job.scores(100, "loyalty", TIME + 2) + job.scores(30, "purchase", TIME + 2, "3"))
    with join_held_back(site), job.release.process("run", cwd=job.folder) as worker:
        wait_until(lambda: job.dead_letters() == {"no_calibration": 30, "undecodable": 1})
        wait_until(lambda: len(job.tail("calibrated")) == len(best) + 280 + 280 + 20 + 100)
        worker.terminate()
        assert worker.wait(60) == 0
    job.send(job.scores(50, "purchase", TIME + 3))


def do_the_second_half(job):
    """Only what the first half stored can keep `a` out, bring `b` back, and keep `c` forgotten."""
    job.site.opt_out("b", "allow", TIME + 20)
    job.site.opt_out("c", "allow", TIME + 20)
    late = [score(c, each["model"], 0.98, TIME + 6) for c in ("a", "c") for each in BOTH]
    job.send(late + job.scores(50, "loyalty", TIME - 1) + job.scores(50, "loyalty", TIME + 4))
    job.run("run", "--until-idle")

    job.publish(
        {"model": "purchase", "model_version": "3"}, {"model": "loyalty", "sampled_rate": 0.3}
    )
    job.run("dead-letters", "replay")
    job.run("run", "--until-idle")


@pytest.mark.parametrize(
    ("release", "registry", "output_format"),
    [("released", "topic", "avro"), ("last_release", "folder", "json")],
)
def test_today_finishes_what_a_release_began(release, registry, output_format, site, run, request):
    site.configure(
        registry={"location": "registry"} if registry == "folder" else {},
        output={"format": output_format},
        join={"partitions": PARTITIONS, "cut_interval": "500ms"},
    )
    job = Job(site, request.getfixturevalue(release))
    do_the_first_half(job)
    changes_before = job.tail("membership")
    job.run = lambda *arguments: run(*arguments).out
    do_the_second_half(job)

    applied = {version: job.apply(version) for version in (1, 2, 3)}
    all_scores, all_segments = applied[3]
    calibrated = job.tail("calibrated")
    assert Counter(pick(each, CALIBRATED_FIELDS) for each in calibrated) == Counter(
        pick(each, CALIBRATED_FIELDS) for each in all_scores
    )
    with_result = *CALIBRATED_FIELDS, "probability"
    for version, (scores, _) in applied.items():
        sent = {pick(e, with_result) for e in calibrated if e["registry_version"] == version}
        assert sent
        assert sent <= {pick(each, with_result) for each in scores}
    assert job.dead_letters() == {"undecodable": 1}

    records, changes = job.tail("segments"), job.tail("membership")
    held = {key: pick(each, SEGMENT_FIELDS) for key, each in fold(records).items()}
    assert held == {key: pick(each, SEGMENT_FIELDS) for key, each in fold(all_segments).items()}
    assert {customer for _, customer in held} & {"a", "b", "c"} == {"b"}
    assert not history_faults(records, changes)
    # Alternation says little unless today's code has put out members whom the release let in.
    let_in = {key for key, each in fold(changes_before).items() if each["change"] == "entered"}
    assert let_in & {key for key, each in fold(changes).items() if each["change"] == "left"}
