"""The whole job on the retail scores, through the command line, checked against `apply`.

    python examples/retail.py FOLDER --kafka localhost:9092          two workers
    python examples/retail.py FOLDER --kafka localhost:9092 --heal   three, and one is killed
    python examples/retail.py FOLDER --kafka localhost:9092 --fit    two heal to fitted segments
    python examples/retail.py FOLDER --kafka localhost:9092 --group  one best offer for each

FOLDER holds scores.csv.gz, holdout.csv.gz, outcomes.csv.gz, revenue.csv.gz, priors.csv and
segments.csv, made from the public Complete Journey data by 84.51°.
With --heal the segments are ranked, and the first priors wrong.
"""

import argparse
import csv
import gzip
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, chdir, suppress
from itertools import groupby
from pathlib import Path
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

import tomli_w

from stream_calib.times import parse_iso

COMMAND = [sys.executable, "-m", "stream_calib"]


def stream_calib(*arguments):
    return subprocess.run([*COMMAND, *arguments], stdout=subprocess.PIPE, check=True).stdout


def table(path):
    with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt", newline="") as file:
        return list(csv.DictReader(file))


def write_files(data, servers, ranked, grouped):
    name = f"retail-{uuid4().hex[:8]}"
    settings = {"name": name, "kafka": {"bootstrap_servers": servers}}
    settings["sources"] = [{"topic": f"{name}.scores"}]
    Path("stream-calib.toml").write_text(tomli_w.dumps(settings))
    segments = [
        {
            "name": row["segment"],
            "inputs": [
                {"model": "loyalty", "target": row["brand_target"]},
                {"model": "purchase", "target": row["category_target"]},
            ],
        }
        | ({"top_share": 0.1} if ranked else {})
        | ({"group": "offer"} if grouped else {})
        for row in table(data / "segments.csv")
    ]
    Path("segments.toml").write_text(tomli_w.dumps({"segments": segments}))
    priors = table(data / "priors.csv")
    with open("wrong.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, priors[0])
        writer.writeheader()
        writer.writerows(row | {"original_rate": 0.5} for row in priors)


def start_worker(stack, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"STREAM_CALIB_HTTP__LISTEN": listen, "STREAM_CALIB_LOG__LEVEL": "warning"}
    worker = subprocess.Popen([*COMMAND, "run", *options], env=os.environ | environment)
    stack.enter_context(worker)
    stack.callback(worker.terminate)
    worker.metrics = f"http://{listen}/metrics"
    return worker


def run_two_workers(stack):
    began = time.monotonic()
    workers = [start_worker(stack, "--until-idle") for _ in range(2)]
    ends = [os.wait4(worker.pid, 0) for worker in workers]
    assert all(status == 0 for _, status, _ in ends), "a worker failed"
    peak = max(usage.ru_maxrss for *_, usage in ends) / (
        2**20 if sys.platform == "darwin" else 1024
    )
    print(f"Two workers took {time.monotonic() - began:.1f} s, and at most {peak:.0f} MiB each.")


def heal_with_a_crash(stack, priors):
    victim, *_ = (start_worker(stack) for _ in range(3))
    stream_calib("run", "--until-idle")

    def shares_swept():
        with suppress(OSError), build_opener(ProxyHandler({})).open(victim.metrics) as answer:
            return [float(x.split()[1]) for x in answer if x.startswith(b"stream_calib_sweep_")]

    while not (shares := shares_swept()) or min(shares) < 1:
        time.sleep(0.1)
    with subprocess.Popen([*COMMAND, "registry", "publish", priors], stdout=subprocess.DEVNULL):
        deadline = time.monotonic() + 60
        while min(shares_swept() or [1]) == 1:
            assert time.monotonic() < deadline, "no sweep was seen"
        victim.kill()
    print("Killed a worker in the middle of its sweep.")
    stream_calib("run", "--until-idle")


def compare_with_apply(data):
    stream_calib("apply", data / "scores.csv.gz", "--out", "batch")
    batch = {
        (row["segment"], row["customer_id"]): (
            *(float(row["probability"]), float(row["raw_score"])),
            parse_iso(row["event_time"]),
        )
        for row in table("batch/segments.csv")
    }
    lines = stream_calib("tail", "segments", "--from-beginning", "--no-follow").splitlines()
    newest = {
        (record["segment"], record["customer_id"]): record for record in map(json.loads, lines)
    }
    stream = {
        key: (record["probability"], record["raw_score"], record["event_time"])
        for key, record in newest.items()
        if not record.get("deleted")
    }
    assert stream == batch, f"{len(stream.items() ^ batch.items()):,} records differ"
    print(f"The segments topic equals apply: {len(stream):,} records.")


def print_log_losses(data):
    window = ["--window", "14d", "--until", "2018-01-01"]
    stream_calib("label", "--outcomes", data / "outcomes.csv.gz", *window, "--out", "labelled.csv")
    losses = defaultdict(list)
    for row in table("labelled.csv"):
        probability = float(row["probability"])
        positive = row["label"] in ("1", "true")
        losses[row["model"]].append(-math.log(probability if positive else 1 - probability))
    for model, each in sorted(losses.items()):
        print(f"Log-loss of {model}: {sum(each) / len(each):.6f}")


def print_best_offers(data):
    """Each snapshot is applied by itself, and its members earn what they went on to spend."""
    scores, revenue = (table(data / f"{name}.csv.gz") for name in ("scores", "revenue"))
    spent = {
        (r["segment"], r["customer_id"], r["event_time"]): float(r["revenue"]) for r in revenue
    }
    earned = 0
    for _, snapshot in groupby(scores, lambda row: row["event_time"]):
        with open("snapshot.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, scores[0])
            writer.writeheader()
            writer.writerows(snapshot)
        stream_calib("apply", "snapshot.csv", "--out", "snapshot")
        members = table("snapshot/segments.csv")
        earned += sum(
            spent.get((r["segment"], r["customer_id"], r["event_time"]), 0) for r in members
        )
    print(f"The members of each snapshot earn ${earned:,.2f} in all.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--kafka", default="localhost:9092")
    parser.add_argument("--heal", action="store_true")
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--group", action="store_true")
    given = parser.parse_args()
    data, priors = given.folder, given.folder / "priors.csv"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_files(data, given.kafka, ranked=given.heal, grouped=given.group)
        stream_calib("registry", "publish", "wrong.csv" if given.heal else priors, "segments.toml")
        stream_calib("send", data / "scores.csv.gz")
        with ExitStack() as stack:
            if given.heal:
                heal_with_a_crash(stack, priors)
            else:
                run_two_workers(stack)
            if given.fit:
                stream_calib("segment", "fit", data / "holdout.csv.gz", "--out", "fitted.toml")
                stream_calib("registry", "publish", "fitted.toml")
                run_two_workers(stack)
        events = stream_calib("tail", "calibrated", "--from-beginning", "--no-follow").count(b"\n")
        print(f"{events:,} calibrated events.")
        compare_with_apply(data)
        if given.group:
            print_best_offers(data)
        if not given.heal:
            print_log_losses(data)


if __name__ == "__main__":
    main()
