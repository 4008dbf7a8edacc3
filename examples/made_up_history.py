"""Write a made-up shop's history into a folder, for docs/walkthrough.md.

    python examples/made_up_history.py history

Each week, two models score every customer. Both were trained on data down-sampled to half
positives. Since then, two things have gone wrong: far fewer customers buy the brand `acme`,
and the scores for `coffee` have become too sure of themselves. Besides, those who buy `acme` in a
week tend to buy `shampoo` too, which a product of the two probabilities does not know.
"""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

CUSTOMERS = 10_000
WEEKS = 6
FIRST_DAY = np.datetime64("2025-03-03T00:00:00")
WEEK = np.timedelta64(7 * 86_400, "s")
SERIES = {
    # (model, target): typical log-odds, their shift since training, how far scores overstate
    ("loyalty", "acme"): (-1.6, -0.7, 1.0),
    ("loyalty", "globex"): (-4.0, 0.0, 1.0),
    ("purchase", "shampoo"): (-2.2, 0.0, 1.0),
    ("purchase", "coffee"): (-1.5, 0.0, 1.7),
}
SEGMENT = """\
[[segments]]
name = "acme-shampoo"
inputs = [{ model = "loyalty", target = "acme" }, { model = "purchase", target = "shampoo" }]
top_share = 0.1
value = 8.0
"""


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def write(path: Path, header: str, rows: Iterable[tuple]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])


def main(folder: Path) -> None:
    random = np.random.default_rng(7)
    customers = np.tile([f"c{number:04}" for number in range(CUSTOMERS)], WEEKS)
    times = FIRST_DAY + WEEK * np.repeat(np.arange(WEEKS), CUSTOMERS)
    scores, outcomes, priors, bought = [], [], [], {}
    shared_luck = random.random(len(customers))
    for (model, target), (typical, shift, stretch) in SERIES.items():
        habit = np.tile(random.normal(0, 1, CUSTOMERS), WEEKS)
        leaning = habit + random.normal(0, 0.6, len(habit))
        believed = typical + stretch * leaning - (stretch - 1) * 0.6
        rate = sigmoid(believed).mean()
        raw = sigmoid(believed - np.log(rate / (1 - rate))).round(6)
        luck = np.where(random.random(len(raw)) < 0.5, shared_luck, random.random(len(raw)))
        bought[target] = luck < sigmoid(typical + shift + leaning)
        bought_at = times + random.integers(1, WEEK.astype(int), len(raw))
        priors.append((model, "1", target, round(rate, 5), 0.5))
        for row, customer in enumerate(customers):
            scores.append((customer, model, "1", target, raw[row], f"{times[row]}Z"))
            if bought[target][row]:
                outcomes.append((customer, model, target, f"{bought_at[row]}Z"))
    revenue = [
        ("acme-shampoo", customers[row], f"{times[row]}Z", round(random.gamma(4, 2), 2))
        for row in np.flatnonzero(bought["acme"] & bought["shampoo"])
    ]

    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "scores.csv", "customer_id model model_version target score event_time", scores)
    write(folder / "outcomes.csv", "customer_id model target event_time", outcomes)
    write(folder / "priors.csv", "model model_version target original_rate sampled_rate", priors)
    write(folder / "revenue.csv", "segment customer_id event_time revenue", revenue)
    (folder / "segments.toml").write_text(SEGMENT)
    print(f"Wrote {len(scores):,} made-up scores and {len(outcomes):,} outcomes to {folder}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "history"))
