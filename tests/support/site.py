"""One installation on a real broker, with short ways to feed it, run it and read it."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

import tomli_w
from confluent_kafka import Producer

from stream_calib.admin.audiences import audiences
from stream_calib.admin.dead_letters import dead_letters
from stream_calib.admin.installation import Installation
from stream_calib.broker.cluster import Cluster
from stream_calib.broker.registry_store import open_registry
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.errors import Unavailable
from stream_calib.settings import load_settings
from stream_calib.times import wall_clock
from stream_calib.topics.lag import stage_partitions
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.outputs import output_records
from stream_calib.worker.service import Worker
from tests.simulation import story
from tests.support.entries import version_of
from tests.support.jvm import free_ports
from tests.support.oracle import Oracle
from tests.support.promises import CalibratedAudit, fold, history_faults, segment_faults

PRIOR = {"model_version": "1", "method": "prior", "original_rate": 0.1, "sampled_rate": 0.5}
BOTH = [{"model": "loyalty"}, {"model": "purchase"}]
REGISTRY = {
    "calibrations": [PRIOR | {"model": "loyalty"}, PRIOR | {"model": "purchase"}],
    "segments": [
        {"name": "all", "inputs": BOTH},
        {"name": "top", "inputs": BOTH, "top_share": 0.25, "value": 10.0},
    ],
}
TIME = 1_700_000_000_000


def score(customer, model="loyalty", value=0.5, event_time=TIME, **more):
    event = {"customer_id": customer, "model": model, "model_version": "1", "score": value}
    return event | {"event_time": event_time} | more


def both(customer, value, event_time=TIME):
    return [score(customer, model, value, event_time) for model in ("loyalty", "purchase")]


def scores(customers, event_time=TIME):
    """Both models' scores of that many made-up customers."""
    return [
        score(f"c{n}", model, (n * step + event_time) % 997 / 997, event_time)
        for n in range(customers)
        for model, step in (("loyalty", 31), ("purchase", 57))
    ]


def wait_until(condition, patience=90):
    """A costly condition is asked less often, as it takes the CPU from what it waits for."""
    deadline = (asked_at := time.monotonic()) + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(min(0.05 + 3 * (time.monotonic() - asked_at), 0.5))
        asked_at = time.monotonic()
    return result


class Site:
    def __init__(self, servers, folder):
        self.name = f"t{uuid4().hex[:10]}"
        self.source, self.opt_out_topic = f"{self.name}.scores", f"{self.name}.opt-outs"
        self.config = folder / "stream-calib.toml"
        self.profile_topic = f"{self.name}.profiles"
        self.events, self.opt_outs, self.profiles, self.oracles = [], [], [], {}
        self._values = {}
        self.configure(
            name=self.name,
            kafka={"bootstrap_servers": servers},
            sources=[{"topic": self.source, "format": "json"}],
            suppressions=[{"topic": self.opt_out_topic, "format": "json"}],
            join={"partitions": 2},
        )
        self.cluster = Cluster(self.settings.kafka)
        self._servers = servers
        self._producer = self.producer()
        opt_outs = TopicSpec(self.opt_out_topic, 1, {"retention.ms": "-1"})
        ensure_topics(self.cluster, [TopicSpec(self.source, 2), opt_outs])

    def close(self):
        """Delete its topics, since thousands of idle partitions slow a shared broker down."""
        topics = self.cluster.admin.list_topics(timeout=30).topics
        if own := [topic for topic in topics if self.name in topic]:
            wait(self.cluster.admin.delete_topics(own, operation_timeout=0).values(), timeout=30)

    def configure(self, **sections):
        for key, value in sections.items():
            merged = self._values.get(key, {}) | value if isinstance(value, dict) else value
            self._values[key] = merged
        self.config.write_text(tomli_w.dumps(self._values))
        self.settings = load_settings(self.config)
        self.layout = TopicLayout(self.settings)

    @property
    def installation(self):
        return Installation(self.settings, self.cluster)

    def listen(self):
        self.configure(http={"listen": f"127.0.0.1:{free_ports(1)[0]}"})

    def get(self, path):
        """The status and the text of a page; status 0 until the worker listens."""
        try:
            answer = build_opener(ProxyHandler({})).open(
                f"http://{self.settings.http.listen}{path}"
            )
        except HTTPError as refusal:
            answer = refusal
        except URLError:
            return 0, ""
        with answer:
            return answer.status, answer.read().decode()

    def producer(self, **config):
        base = {"bootstrap.servers": self._servers, "enable.idempotence": True, "log_level": 0}
        return Producer(base | config)

    def publish(self, registry=REGISTRY):
        entries = version_of(registry)
        with open_registry(self.settings.registry_location, self.settings.kafka) as opened:
            version = opened.publish(
                entries.calibrations, entries.segments, entries.listed_groups
            ).after
        self.oracles[version.number] = Oracle(version.to_dict())

    def send(self, events):
        self.events += events
        self.send_bytes(json.dumps(each) for each in events)

    def opt_out(self, customer, action, event_time=TIME):
        self.opt_outs.append({"customer_id": customer, "action": action, "event_time": event_time})
        self.send_bytes([json.dumps(self.opt_outs[-1])], self.opt_out_topic)

    def read_profiles(self):
        self.configure(attributes=[story.PROFILES | {"topic": self.profile_topic}])
        ensure_topics(self.cluster, [self.layout.input_spec(self.profile_topic)])

    def send_profiles(self, events):
        self.profiles += events
        for key, value, sent_at in map(story.profile_record, events):
            self._producer.produce(self.profile_topic, value, key, timestamp=sent_at)
        assert self._producer.flush(60) == 0

    def send_bytes(self, values, topic=None, **options):
        for number, value in enumerate(values):
            self._producer.produce(topic or self.source, value, **{"key": str(number)} | options)
        assert self._producer.flush(60) == 0

    def run_until_idle(self):
        worker = Worker(self.settings)
        worker.run(until_idle=True)
        return worker

    @contextmanager
    def running(self, until_idle=False, **options):
        """A worker in a thread. What it raises, the block's end raises."""
        worker = Worker(self.settings, **options)
        with ThreadPoolExecutor(1) as pool:
            worker.outcome = pool.submit(worker.run, until_idle)
            try:
                yield worker
            finally:
                worker.stop()
                worker.outcome.result(60)

    @contextmanager
    def process(self, *arguments):
        command = [sys.executable, "-m", "stream_calib", *arguments, "--config", self.config]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                process.kill()

    def wait_until_drained(self):
        def is_drained(stage):
            with suppress(Unavailable):  # A topic may be new, and a broker just back.
                read = stage_partitions(self.cluster, self.layout, stage)
                return read and self.cluster.is_drained(self.layout.group(stage), read)

        wait_until(lambda: is_drained("calibrate") and is_drained("join"))

    def output(self, kind):
        return [record for batch in output_records(self.settings, kind) for record in batch]

    def members(self, name):
        held = fold(self.output("segments"))
        return {key[1] for key, record in held.items() if key[0] == name and record["member"]}

    def dead_letters(self):
        return list(dead_letters(self.installation))

    def prices(self):
        found = audiences(self.installation, self.installation.version_in_force(), wall_clock())
        return {each.segment: each.price for each in found if each.price}

    def faults(self):
        """How the outputs differ from the oracle's, for all that `send` and `opt_out` sent."""
        audit = CalibratedAudit(self.oracles)
        audit.sent(self.events)
        audit.received(self.output("calibrated"))
        records, oracle = self.output("segments"), self.oracles[max(self.oracles)]
        oracle.prices = self.prices() if oracle.priced else {}
        given = self.events, self.opt_outs, int(time.time() * 1000)
        has_control = self.cluster.partitions(self.settings.output_topic("control"))
        control = self.output("control") if has_control else []
        return (
            audit.faults()
            + segment_faults(fold(records), oracle, *given, control=control, profiles=self.profiles)
            + history_faults(records, self.output("membership"), control)
        )
