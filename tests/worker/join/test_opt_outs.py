"""A score must not let a customer in while that customer's opt-out is on its way."""

import json
from contextlib import contextmanager

from tests.support.site import TIME, both, scores, wait_until


def entered(site):
    return {e["customer_id"] for e in site.output("membership") if e["change"] == "entered"}


@contextmanager
def opt_outs_held_back(site):
    """Nobody can read past an open transaction."""
    producer = site.producer(**{"transactional.id": site.name})
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(site.opt_out_topic, b"")
    assert producer.flush(60) == 0
    yield
    producer.abort_transaction()


def test_opt_outs_that_wait_at_a_start_win_with_two_workers(site):
    site.publish()
    site.send(scores(40))
    others = (
        {"customer_id": f"o{n}", "action": "suppress", "event_time": TIME} for n in range(30_000)
    )
    site.send_bytes(map(json.dumps, others), site.opt_out_topic)
    for number in range(20):
        site.opt_out(f"c{number}", "suppress")
    site.configure(join={"cut_interval": "500ms"})
    with site.running():
        site.run_until_idle()
    assert entered(site) == {f"c{number}" for number in range(20, 40)}
    assert not site.faults()


def test_nobody_enters_while_opt_outs_lag_but_members_leave(site):
    inputs = [{"model": "loyalty"}]
    site.publish()
    site.publish({"segments": [{"name": "likely", "inputs": inputs, "min_probability": 0.05}]})
    site.configure(join={"max_opt_out_lag": "2s", "cut_interval": "500ms"})
    site.listen()
    site.send(both("member", 0.9))
    with site.running():
        wait_until(lambda: site.get("/readyz")[0] == 200 and site.members("likely"))
        with opt_outs_held_back(site):
            site.opt_out("out", "suppress")
            wait_until(lambda: "Opt-outs lag by more than 2 s" in site.get("/healthz")[1])
            site.send([*both("out", 0.9), *both("new", 0.9)])
            site.send(both("member", 0.1, TIME + 1))
            wait_until(lambda: len(site.output("calibrated")) == 8 and not site.members("likely"))
            assert entered(site) == {"member"}
        wait_until(lambda: site.members("likely") and site.get("/healthz")[0] == 200)
    assert entered(site) == {"member", "new"}
    assert {e["reason"] for e in site.output("membership") if e["segment"] == "likely"} == {"score"}
