"""Says what is wrong with a worker, in sentences. No sentence means that all is well."""

from collections.abc import Iterator

from stream_calib.settings import Settings
from stream_calib.worker.monitoring.stats import FLOOD_WINDOW_SECONDS, Vitals

_FLOOD_FROM_RECORDS, _FLOOD_FROM_SHARE = 100, 0.25


def hung(vitals: Vitals, settings: Settings) -> Iterator[str]:
    """What a restart would mend."""
    poll_limit = int(settings.kafka.client.get("max.poll.interval.ms", settings.worker.stuck_after))
    for name, pulse in vitals.stages.items():
        silence = vitals.clock() - (pulse.stepped_at or vitals.clock())
        if silence > min(settings.worker.stuck_after, poll_limit):
            yield f"The {name} stage is stuck: it has been on one step for {silence // 1000} s."


def unhealthy(vitals: Vitals, settings: Settings) -> Iterator[str]:
    yield from hung(vitals, settings)
    long_ago = vitals.clock() - settings.worker.stuck_after
    if (fault := vitals.kafka_fault) and fault.at < long_ago:
        yield fault.text
    for name, pulse in vitals.stages.items():
        if pulse.failing_since and pulse.failing_since < long_ago:
            yield f"The {name} stage is stuck: {pulse.failure}"
    restoring = _restoring(vitals)
    for place, stall in sorted(vitals.stalls.items()):
        if stall.since < long_ago and stall.is_held_back:
            yield (
                f"The last stable offset of {place} is stuck at {stall.offset}: an open "
                "transaction holds all readers back."
            )
        elif stall.since < long_ago and not restoring:
            yield f"{place} has unread records, but is stuck at offset {stall.offset}."
    read, dead = vitals.recent_input()
    if dead >= max(_FLOOD_FROM_RECORDS, _FLOOD_FROM_SHARE * read):
        yield (
            f"A flood of dead letters: {dead:,} of {read:,} records in the last "
            f"{FLOOD_WINDOW_SECONDS} s. See `stream-calib dead-letters list`."
        )


def unready(vitals: Vitals, settings: Settings) -> Iterator[str]:
    for name, pulse in vitals.stages.items():
        if not pulse.has_joined:
            yield f"The {name} stage is joining its group."
    for number, share in _restoring(vitals).items():
        yield f"Partition {number} is restoring: {share:.0%}."


def _restoring(vitals: Vitals) -> dict[int, float]:
    figures = sorted(vitals.partitions.copy().items())
    return {number: each.share_done for number, each in figures if each.phase == "restoring"}
