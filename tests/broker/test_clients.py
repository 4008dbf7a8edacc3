import pytest

from stream_calib.broker.clients import client_config
from stream_calib.errors import UsageError
from stream_calib.settings import KafkaSettings


def config(client, **defaults):
    return client_config(KafkaSettings(bootstrap_servers="127.0.0.1:1", client=client), **defaults)


@pytest.mark.parametrize(
    "client",
    [
        {"group.id": "None"},
        {"topic.auto.offset.reset": "latest"},
        {"request.required.acks": 1},
        {"delivery.report.only.error": True},
    ],
    ids=str,
)
def test_no_spelling_overrides_what_the_guarantees_rest_on(client):
    with pytest.raises(UsageError, match="is set by stream-calib"):
        config(client)


def test_repeating_our_value_leaves_a_reader_its_own():
    reading = {"auto.offset.reset": "earliest", "isolation.level": "read_uncommitted"}
    repeated = {"auto.offset.reset": "error", "isolation.level": "read_committed"}
    assert config(repeated, **reading).items() >= reading.items()
