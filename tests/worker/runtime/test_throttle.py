from stream_calib.worker.runtime.throttle import Throttle


def test_only_full_and_quick_batches_undo_a_timeout_at_once():
    throttle = Throttle()
    throttle.failed(share_of_timeout=1)
    throttle.committed(share_of_timeout=0.01, was_full=False)
    throttle.committed(share_of_timeout=0.4, was_full=True)
    assert throttle.scaled(100) == 25
    for _ in range(3):
        throttle.committed(share_of_timeout=0.01, was_full=True)
    assert throttle.scaled(100) == 100
