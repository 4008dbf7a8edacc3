"""The peak memory of `report --sample` on very many made-up scores, which come through a pipe.

python benchmarks/large_report.py [--scores 100000000] [--sample 0.02]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import stream_calib as sc

BLOCK = 500_000
"""Customers. Each has a score of two models, which one segment multiplies."""


def blocks(count):
    """One block is made, and each copy of it goes to customers of its own."""
    random, lines = np.random.default_rng(0), []
    for model in "ab":
        scores = random.beta(1, 6, BLOCK)
        rows = enumerate(zip(scores, random.random(BLOCK) < scores, strict=True))
        lines += [f"####-{n},{model},1,{p:.4f},2026-01-05,{y:d}\n" for n, (p, y) in rows]
    block = "".join(lines).encode()
    yield b"customer_id,model,model_version,score,event_time,label\n"
    yield from (block.replace(b"####", b"%04d" % copy) for copy in range(count // (2 * BLOCK)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scores", type=int, default=100_000_000)
    parser.add_argument("--sample", default="0.02")
    given = parser.parse_args()
    with TemporaryDirectory() as folder, Path(folder, "figures.json").open("w+") as figures:
        entries = [sc.entry(sc.Identity(), model=model, model_version=1) for model in "ab"]
        sc.publish(folder, *entries, {"name": "both", "inputs": [{"model": m} for m in "ab"]})
        command = [sys.executable, "-m", "stream_calib", "report", "/dev/stdin", "--json"]
        command += ["--sample", given.sample, "--registry", folder, "--out", f"{folder}/page.html"]
        report = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=figures)
        with report.stdin:
            report.stdin.writelines(blocks(given.scores))
        _, status, usage = os.wait4(report.pid, 0)
        assert status == 0, "the report failed"
        figures.seek(0)
        judged = json.load(figures)["totals"]["rows"]
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
    seconds = usage.ru_utime + usage.ru_stime
    print(
        f"Judged {judged:,} of {given.scores:,} scores in {seconds:.0f} CPU-s and {peak:,.0f} MiB."
    )


if __name__ == "__main__":
    main()
