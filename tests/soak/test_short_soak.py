import pytest

from tests.soak.soak import WORKER_FAULTS, soak


@pytest.mark.timeout(600)
def test_nothing_is_lost_doubled_wrong_or_stalled(tmp_path):
    # The brokers' faults are left to scripts/soak, since a change of leader can stall the join.
    result = soak(tmp_path, faults=10, events=60_000, kinds=tuple(WORKER_FAULTS))
    assert result.done.keys() >= WORKER_FAULTS.keys()
    assert not result.broken
