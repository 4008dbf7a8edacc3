"""A worker of the released commit shares the work with today's, and takes over what that left."""

from stream_calib.broker.log_reader import read_topic
from tests.support.site import BOTH, REGISTRY, TIME, Site, score, wait_until
from tests.worker.join.test_opt_outs import opt_outs_held_back

SEGMENTS = [
    {"name": "tenth", "inputs": BOTH[:1], "top_share": 0.1},
    {"name": "sure", "inputs": BOTH[:1], "min_probability": 0.9},
]


def scores(step, event_time):
    return [score(f"c{n}", "loyalty", n * step % 997 / 1200, event_time) for n in range(1500)]


def has_windows(site):
    batches = read_topic(site.cluster, site.layout.rank_summaries)
    newest = {each.key(): each.value() for batch in batches for each in batch}
    return [b"skipped" in newest[f"{number}/tenth".encode()] for number in range(2)]


def test_windows_held_entries_and_erasures_do_not_trouble_the_release(released, kafka, tmp_path):
    site = Site(kafka.servers, tmp_path)
    site.configure(join={"cut_interval": "500ms"})
    site.publish(REGISTRY | {"segments": SEGMENTS})
    site.send(scores(37, TIME))
    site.opt_out("c1", "erase")
    released.run("run", "--until-idle", cwd=tmp_path)

    with opt_outs_held_back(site), site.running() as worker:
        site.send([score("held", value=0.999), *scores(41, TIME + 1)])
        wait_until(lambda: sum(e.scores for e in worker.stats.partitions.copy().values()) == 1503)
        wait_until(lambda: all(has_windows(site)))
    assert not site.members("sure")
    for topic in (site.settings.output_topic("segments"), site.layout.rank_summaries):
        assert site.cluster.topic_config(topic)["max.compaction.lag.ms"] == "21600000"

    with released.process("run", cwd=tmp_path) as old:
        wait_until(lambda: site.members("sure") == {"held"})
        with site.running() as worker:
            wait_until(lambda: len(worker.stats.partitions) == 1)
            site.opt_out("c2", "erase", TIME + 2)
            site.send(scores(43, TIME + 2))
            site.wait_until_drained()
            wait_until(lambda: not site.faults())
            assert not any(has_windows(site))
        assert old.poll() is None
