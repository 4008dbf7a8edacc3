"""Programs and settings that were written for the released commit, run on today's code."""

import gzip
import json
import os
import subprocess
import sys
from random import Random

import pytest
import yaml

from tests.support.manual import Terminal, assert_shows, blocks
from tests.support.releases import TODAY
from tests.support.site import score


@pytest.fixture
def examples(released):
    return released.source / "examples"


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pointed_at(site, **more):
    """An environment in which an example's own settings file leads to the site's broker."""
    own = {"NAME": site.name, "KAFKA__BOOTSTRAP_SERVERS": site.settings.kafka.bootstrap_servers}
    return os.environ | {f"STREAM_CALIB_{key}": value for key, value in (own | more).items()}


def test_the_released_environment_holds_the_released_code(released, tmp_path):
    code = "import stream_calib; print(stream_calib.__file__)"
    path = subprocess.check_output([released.python, "-c", code], cwd=tmp_path, text=True)
    assert path.startswith(str(released.python.parents[1]))


def test_the_notebook_snippet(released, tmp_path):
    page = blocks(released.source / "docs/calibration.md")
    (at,) = (number for number, block in enumerate(page) if block.language == "python")
    assert_shows(page[at + 1].text, Terminal(tmp_path).python(page[at].text))


def test_every_public_name_is_still_there(released, tmp_path):
    code = "import stream_calib; print(*stream_calib.__all__, sep=', ')"
    names = subprocess.check_output([released.python, "-c", code], cwd=tmp_path, text=True)
    assert "fit" in names
    python("-c", f"from stream_calib import {names}", cwd=tmp_path)


def test_the_made_up_history(examples, tmp_path):
    python(examples / "made_up_history.py", tmp_path)
    here = {"cwd": tmp_path}
    TODAY.run("registry", "publish", "priors.csv", "segments.toml", "--registry", "r", **here)
    said = TODAY.run("apply", "scores.csv", "--out", "out", "--registry", "r", **here).stderr
    assert "144,000 calibrated scores, 600 segment records and 0 rejected" in " ".join(said.split())


def test_the_compose_feed(examples, site, schema_registry):
    environment = pointed_at(
        site,
        SOURCES=json.dumps([{"topic": f"{site.name}.fed"}]),
        SCHEMA_REGISTRY__URL=schema_registry.url,
        HTTP__LISTEN="127.0.0.1:0",
    )
    there = {"cwd": examples / "compose", "env": environment}
    python("feed.py", "--rate", "2000", "--seconds", "1", **there)
    TODAY.run("registry", "publish", "registry.toml", **there)
    TODAY.run("run", "--until-idle", **there)
    tail = TODAY.run("tail", "calibrated", "--from-beginning", "--no-follow", **there)
    assert len(tail.stdout.splitlines()) == 2000


def test_the_audience_consumer(examples, site, kafka):
    site.publish()
    site.send([score("c1", "loyalty"), score("c1", "purchase")])
    TODAY.run("run", "--until-idle", "--config", site.config)
    command = [sys.executable, "-u", examples / "audience_consumer.py", kafka.servers, site.name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as consumer:
        try:
            lines = {consumer.stdout.readline().strip() for _ in range(4)}
        finally:
            consumer.kill()
    assert {"c1 entered all (score)", "bid for c1 in all at p = 0.0100"} <= lines


def test_the_protobuf_decoder(examples, site):
    folder = examples / "protobuf"
    settings = (folder / "stream-calib.toml").read_text()
    site.config.write_text(settings.replace('"predictions"', f'"{site.source}"'))
    there = {"cwd": site.config.parent, "env": pointed_at(site) | {"PYTHONPATH": str(folder)}}
    event = "Prediction(user_id=7, probabilities=[0.5, 0.5], scored_at={'seconds': 1700000000})"
    code = f"from predictions import Prediction; print({event}.SerializeToString().hex())"
    site.send_bytes([bytes.fromhex(python("-c", code, **there))])
    TODAY.run("registry", "publish", examples / "compose/registry.toml", **there)
    TODAY.run("run", "--until-idle", **there)
    tail = TODAY.run("tail", "calibrated", "--from-beginning", "--no-follow", **there)
    record = json.loads(tail.stdout)
    assert (record["customer_id"], record["probability"]) == ("7", pytest.approx(0.1))


def test_the_kubernetes_settings(examples, tmp_path):
    config_map, _, workers = yaml.safe_load_all((examples / "kubernetes.yml").read_text())
    (container,) = workers["spec"]["template"]["spec"]["containers"]
    environment = os.environ | {variable["name"]: "made-up" for variable in container["env"]}
    (tmp_path / "stream-calib.toml").write_text(config_map["data"]["stream-calib.toml"])
    plan = TODAY.run("topics", "plan", "--json", cwd=tmp_path, env=environment)
    assert json.loads(plan.stdout)["topics"]


def test_the_retail_script_on_made_up_data(examples, kafka, tmp_path):
    random, series = Random(1), [("loyalty", "acme"), ("purchase", "soap")]
    keys = [(f"c{number}", *each) for number in range(200) for each in series]
    tables = {
        "scores.csv.gz": ["customer_id,model,target,model_version,score,event_time"]
        + [f"{','.join(key)},1,{random.uniform(0.01, 0.99)},2017-06-01T00:00:00Z" for key in keys],
        "outcomes.csv.gz": ["customer_id,model,target,event_time"]
        + [f"{','.join(key)},2017-06-02T00:00:00Z" for key in keys[::7]],
        "priors.csv": ["model,target,model_version,original_rate,sampled_rate"]
        + [f"{model},{target},1,0.1,0.5" for model, target in series],
        "segments.csv": ["segment,brand_target,category_target", "acme-soap,acme,soap"],
    }
    for name, lines in tables.items():
        with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "wt") as file:
            file.write("\n".join(lines))
    said = python(examples / "retail.py", tmp_path, "--kafka", kafka.servers)
    for text in ("400 calibrated events", "equals apply: 200 records", "Log-loss of purchase"):
        assert text in said
