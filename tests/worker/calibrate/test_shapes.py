"""Other teams' shapes on a real topic, and each score once through dead letters."""

import json
import tomllib
from collections import Counter

from stream_calib.operations.dead_letters import replay_dead_letters
from tests.support.inputs import CONSTANTS, SHAPES
from tests.support.site import PRIOR, TIME

ITEMS = {"target": "items[*].brand", "score": "items[*].p", "event_time": "items[*].at"}


def test_every_shape_on_one_topic(site, caplog):
    sources, calibrations, expected = [], [], []
    for name, shape in SHAPES.items():
        settings = {"topic": site.source, "format": "json"} | shape.settings
        where = settings.get("where", {}) | {"$header.shape": name}
        sources.append(settings | {"where": where, "constants": CONSTANTS | {"model": name}})
        site.send_bytes([shape.value], headers={"shape": name})
        expected += [(name, *row) for row in shape.rows]
        calibrations.append(PRIOR | {"model": name})
        if "class" in name or name == "normalise":
            classes = sorted({row[1] for row in shape.rows}) or ["a", "b"]
            rates = {"original_rates": dict.fromkeys(classes, 1 / len(classes))}
            calibrations[-1] = {"model": name, "model_version": "1", "method": "prior"} | rates
    site.configure(sources=sources)
    site.publish({"calibrations": calibrations})
    site.opt_out("1002.0", "suppress")
    site.run_until_idle()

    names = ("model", "customer_id", "target", "raw_score", "event_time")
    found = [tuple(each[name] or "" for name in names) for each in site.output("calibrated")]
    assert sorted(found) == sorted(expected, key=lambda row: row[:3])
    refused = {name for name, shape in SHAPES.items() if shape.refusal}
    assert {each.original.headers()[0][1].decode() for each in site.dead_letters()} == refused
    assert 'convert = { customer_id = "integer" }' in caplog.text


def test_a_replay_gives_the_rejected_items_and_no_others(site):
    source = {"topic": site.source, "format": "json", "fields": ITEMS, "constants": CONSTANTS}
    site.configure(sources=[source])
    site.publish({"calibrations": [PRIOR | {"model": "m", "target": "a"}]})
    given = [("a", 0.2, TIME), ("a", 1.000005, TIME + 1), ("b", 0.7, TIME), ("b", "x", TIME)]
    items = [dict(zip(("brand", "p", "at"), each, strict=True)) for each in given]
    site.send_bytes([json.dumps({"customer_id": "u", "items": items})])

    def scores():
        site.run_until_idle()
        return Counter((each["target"], each["raw_score"]) for each in site.output("calibrated"))

    assert scores() == {("a", 0.2): 1}
    site.configure(sources=[source | {"convert": {"score": "clip"}}])
    site.publish({"calibrations": [PRIOR | {"model": "m", "target": "b"}]})
    for _ in range(2):
        assert replay_dead_letters(site.cluster, site.layout) == (1, 0)
        assert scores() == {("a", 0.2): 1, ("a", 1.0): 1, ("b", 0.7): 1}


def test_check_guides_to_a_source_that_reads_the_topic(site, run):
    items = [{"brand": "a", "p": 0.9}, {"brand": "b", "p": 0.7}]
    event = {"user": {"id": "1002.0"}, "body": json.dumps({"items": items}), "ts": TIME}
    site.send_bytes([json.dumps(event)] * 20)
    site.configure(sources=[{"topic": site.source}])
    printed = run("check", status=1).out
    assert "body.items[*].p 0.9, 0.7" in " ".join(printed.split())
    block = printed[printed.index("[[sources]]") :].partition("\nwarn")[0]
    site.configure(sources=tomllib.loads(block)["sources"])
    printed = run("check").out
    assert "target='b' score=0.7" in printed
    assert 'convert = { customer_id = "integer" }' in printed
    assert "predicted label" in printed


def test_a_dead_letter_of_the_release_still_skips_what_it_gave(site, released):
    site.publish({"calibrations": [PRIOR | {"model": "m", "target": "a"}]})
    site.send(
        [CONSTANTS | {"customer_id": "u", "event_time": TIME, "scores": {"a": 0.2, "b": 0.7}}]
    )
    released.run("run", "--until-idle", "--config", site.config)
    site.publish({"calibrations": [PRIOR | {"model": "m", "target": "b"}]})
    assert replay_dead_letters(site.cluster, site.layout) == (1, 0)
    site.run_until_idle()
    assert sorted(each["target"] for each in site.output("calibrated")) == ["a", "b"]
