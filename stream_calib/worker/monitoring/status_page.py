"""The page at `/`: what one worker holds and does."""

from functools import cache
from typing import TYPE_CHECKING

from stream_calib.segments.describing import cut_rule, formula
from stream_calib.settings import Settings
from stream_calib.times import format_time
from stream_calib.worker.monitoring import health
from stream_calib.worker.monitoring.stats import Vitals

if TYPE_CHECKING:
    from jinja2 import Template

MAX_SEGMENT_ROWS = 500


def status_page(settings: Settings, vitals: Vitals) -> str:
    return _template().render(
        name=settings.name,
        vitals=vitals,
        faults=list(health.unhealthy(vitals, settings)),
        waits=list(health.unready(vitals, settings)),
        models=vitals.scores.by_model(),
        segments=sorted(vitals.version.segments, key=lambda each: each.name)[:MAX_SEGMENT_ROWS],
        partitions=sorted(vitals.partitions.copy().items()),
        dead_letters=vitals.dead_letters.copy(),
        problems=list(vitals.problems)[::-1],
    )


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(
        loader=PackageLoader("stream_calib.worker.monitoring"),
        autoescape=True,
        undefined=StrictUndefined,
    )
    pages.filters["number"] = "{:,}".format
    pages.filters["time"] = lambda at: format_time(at - at % 1000)
    pages.filters |= {"formula": formula, "cut_rule": cut_rule}
    return pages.get_template("status.html")
