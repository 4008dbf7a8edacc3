"""The committed records of the calibrated topic and the outcome topics."""

from collections.abc import Callable, Iterator

import numpy as np

from stream_calib.broker.log_reader import read_topic
from stream_calib.errors import StreamCalibError, UsageError
from stream_calib.evaluation.labels import Feed
from stream_calib.evaluation.scores import JudgedScores
from stream_calib.events import CalibratedScores
from stream_calib.history.tally import Tally
from stream_calib.settings import Settings
from stream_calib.wire.outputs import EventReader
from stream_calib.wire.schema_registry import open_schema_registry
from stream_calib.wire.sources import OutcomeSource


def calibrated_scores(settings: Settings, since: int | None) -> JudgedScores:
    topic = settings.output_topic("calibrated")
    if topic is None:
        raise UsageError("output.calibrated is off, so no topic holds the scores. Name a file.")
    reader = EventReader(
        "calibrated", settings.output.format, open_schema_registry(settings.schema_registry)
    )
    parts = []
    for messages in read_topic(settings.kafka, topic):
        events = reader.columns(messages)
        assert isinstance(events, CalibratedScores)
        parts.append(events if since is None else events.take(events.event_time >= since))
    if not any(map(len, parts)):
        raise StreamCalibError(
            f"Topic {topic} holds no scores{'' if since is None else ' from --since on'}. "
            "A worker (`stream-calib run`) fills it."
        )
    events = CalibratedScores.concat(parts)
    return JudgedScores(
        origin=np.arange(len(events)),
        customer_id=events.customer_id,
        model=events.model,
        model_version=events.model_version,
        target=events.target,
        score=events.raw_score,
        event_time=events.event_time,
        class_count=np.zeros(len(events), dtype=np.int64),
        probability=events.probability,
        threshold=events.threshold,
    )


def outcome_feeds(settings: Settings, note: Callable[[str], None]) -> Iterator[Feed]:
    if not settings.outcomes:
        raise UsageError(
            "There are no outcomes to read. Name a file with --outcomes, "
            "or add an [[outcomes]] topic to the settings."
        )
    schema_registry = open_schema_registry(settings.schema_registry)
    for source in settings.outcomes:
        name = f"topic {source.topic}"
        reader, tally, parts = OutcomeSource(source, schema_registry), Tally(name), []
        for messages in read_topic(settings.kafka, source.topic):
            decoded = reader.read(messages)
            parts.append(decoded.events)
            for rejection in decoded.rejections:
                message = messages[rejection.origin]
                place = f"Partition {message.partition()}, offset {message.offset()}"
                tally.leave_out(place, rejection.detail)
        outcomes = tally.joined(parts)
        for line in tally.notes():
            note(line)
        yield Feed(name, outcomes, source.max_future)
