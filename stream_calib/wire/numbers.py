"""Numbers as people write them: 0,5 and 10% and $1,234.50."""

import re
from decimal import Decimal

_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?|nan|inf|infinity)", re.A | re.I)
_CURRENCY = re.compile(r"\s*[$€£¥₹]\s*")
_LEDGER_NEGATIVE = re.compile(r"^\((.*)\)$|^(.+)-$")
_GROUPED = {
    "point": re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}|[\s'’]\d{3})+(\.\d*)?"),
    "comma": re.compile(r"[+-]?[1-9]\d{0,2}(?:[.\s'’]\d{3})+(,\d*)?"),
}
_MAX_LENGTH, _MAX_GROUPED_LENGTH = 260, 40


def number_readings(text: str, *, is_amount: bool = False) -> dict[str, float]:
    """The number under each decimal mark that fits. Only an amount can have two."""
    if len(text) > _MAX_LENGTH:
        return {}
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if is_amount:
        text = _LEDGER_NEGATIVE.sub(r"-\1\2", _CURRENCY.sub("", text))
    percent = text.endswith("%")
    text = text.removesuffix("%").rstrip()
    readings = {}
    for mark, point, other in (("point", ".", ","), ("comma", ",", ".")):
        grouped = is_amount and _GROUPED[mark].fullmatch(text[:_MAX_GROUPED_LENGTH])
        plain = re.sub(rf"[\s'’{other}]", "", text) if grouped else text
        if other not in plain and _PLAIN.fullmatch(plain := plain.replace(point, ".")):
            readings[mark] = float(Decimal(plain) / 100 if percent else plain)
    return readings
