from tests.soak.commits import MAX_GAP_SECONDS, CommitWatch
from tests.support.site import scores


def test_only_a_partition_with_uncommitted_work_counts_as_stalled(site):
    now, long_gaps_at = [0], []
    watch = CommitWatch(site, lambda: long_gaps_at.append(now[0]), clock=lambda: now[0])

    def let_pass(seconds):
        for _ in range(seconds):
            now[0] += 1
            watch.look()

    site.publish()
    site.send(scores(50))
    with site.running():
        site.wait_until_drained()
        let_pass(MAX_GAP_SECONDS + 5)
        assert (watch.stalls, watch.longest.seconds) == ({}, 1)

        # An open transaction holds one partition of the join back, and no other.
        holder = site.producer(**{"transactional.id": site.name})
        holder.init_transactions()
        holder.begin_transaction()
        holder.produce(site.layout.repartition, b"", partition=1)
        assert holder.flush(60) == 0
        let_pass(MAX_GAP_SECONDS + 5)
        assert [gap[1:3] for gap in watch.stalls.values()] == [
            ("join", f"{site.layout.repartition}[1]")
        ]
        assert watch.longest.seconds > MAX_GAP_SECONDS
        assert len(long_gaps_at) == 1
        holder.abort_transaction()
