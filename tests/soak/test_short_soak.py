import pytest

from tests.soak.soak import FAULTS, soak


@pytest.mark.timeout(600)
def test_nothing_is_lost_doubled_wrong_or_stalled(tmp_path):
    result = soak(tmp_path, faults=10, events=60_000)
    assert result.done.keys() >= FAULTS.keys()
    assert not result.broken
