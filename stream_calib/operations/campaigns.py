"""When each customer of a campaign first entered its segment, or its control group."""

from collections.abc import Callable

import numpy as np

from stream_calib.broker.cluster import Cluster
from stream_calib.errors import StreamCalibError
from stream_calib.evaluation.lift import FirstEntries
from stream_calib.events import MembershipChanges
from stream_calib.operations.exports import read_changes
from stream_calib.registry.entries import Segment
from stream_calib.registry.log import Registry
from stream_calib.segments.control import is_withheld
from stream_calib.settings import Settings
from stream_calib.times import format_time


def first_entries(
    settings: Settings, registry: Registry, name: str, note: Callable[[str], None]
) -> tuple[Segment, FirstEntries]:
    """The campaign lasts for as long as the segment had its latest control share and salt."""
    version = registry.required(settings.registry.version)
    topic = settings.output_topic("control")
    # With a topic, a campaign that has ended can still be measured.
    if (
        not (topic and Cluster(settings.kafka).partitions(topic))
        and not version.segment(name).control_share
    ):
        raise StreamCalibError(
            f"The segment {name!r} has no control_share, so nothing shows its lift."
        )
    (members, members_from), (control, control_from) = (
        read_changes(settings, kind, name) for kind in ("membership", "control")
    )
    if not len(entered := control.take(control.change == b"entered")):
        raise StreamCalibError(
            f"Nobody has entered the control group of {name!r}. It needs a control_share."
        )
    if whole_from := max(members_from, control_from):
        note(
            f"Warning: retention has deleted changes before {format_time(whole_from)}, so some "
            "customers are missing, or count from a later entry than their first."
        )
    changes = MembershipChanges.concat([members, control])
    is_control = np.arange(len(changes)) >= len(members)
    latest = int(entered.registry_version.max())
    segment = registry.get(latest).segment(name)
    first, last = _span(registry, segment, latest, np.unique(changes.registry_version).tolist())
    during = (changes.registry_version >= first) & (changes.registry_version <= last)
    counted = during & (changes.change == b"entered")
    entries = FirstEntries(changes.customer_id, changes.changed_at, is_control).take(counted)
    if len(earlier := changes.take(changes.registry_version < first)):
        began = int(changes.changed_at[during].min())
        note(f"This control group began at {format_time(began)}. Earlier members count from then.")
        entries = FirstEntries.concat([_already_in(earlier, segment, began), entries])
    entries = entries.take(entries.entered_at.argsort(kind="stable"))
    return segment, entries.take(np.unique(entries.customer_id, return_index=True)[1])


def _span(registry: Registry, segment: Segment, latest: int, numbers: list[int]) -> tuple[int, int]:
    """The first and the last of the versions around `latest` that withhold the same customers."""
    ends = []
    for way in ([n for n in reversed(numbers) if n < latest], [n for n in numbers if n > latest]):
        end = latest
        for number in way:
            other = registry.get(number).segments_by_name.get(segment.name)
            if not other or (other.control_share, other.salt) != (
                segment.control_share,
                segment.salt,
            ):
                break
            end = number
        ends.append(end)
    return ends[0], ends[1]


def _already_in(earlier: MembershipChanges, segment: Segment, began: int) -> FirstEntries:
    """On each topic, entries and exits alternate. So whoever has more entries is in."""
    customers, place = np.unique(earlier.customer_id, return_inverse=True)
    inside = customers[np.bincount(place, np.where(earlier.change == b"entered", 1, -1)) > 0]
    return FirstEntries(inside, np.full(len(inside), began), is_withheld(segment, inside))
