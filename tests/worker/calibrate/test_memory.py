import json
import sys

import pytest

from tests.support.site import score


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_large_events_that_compress_well_are_not_all_expanded_at_once(site):
    # Only one is parsed, which keeps this quick.
    site.configure(sources=[{"topic": site.source, "format": "json", "where": {"$key": "199"}}])
    site.publish()
    producer = site.producer(**{"compression.type": "lz4", "message.max.bytes": 5_000_000})
    event = json.dumps(score("c1", padding="a" * 4_100_000)).encode()
    for number in range(200):
        producer.produce(site.source, event, str(number))
        producer.flush(30)
    with site.process("run") as worker:
        site.wait_until_drained()
        with open(f"/proc/{worker.pid}/status") as status:
            (peak_kib,) = (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert len(site.output("calibrated")) == 1
    assert peak_kib < 500 * 1024
