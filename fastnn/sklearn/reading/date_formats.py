"""From how a cell looks to the `strptime` formats that it may have, and from those to instants."""

import datetime
import functools
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

ISO = "ISO8601"

_FEW_TEXTS = 16  # which Python parses in less time than one call of pandas takes
_LONGEST = 64
_YEARS = 1700, 2200  # unless it is in ISO 8601, anything further off is taken for a code
_ZEROS = str.maketrans("123456789", "0" * 9)

# These match shapes, in which each digit is 0.
_ISO = re.compile(r"0000-00-00([T ]00(:00(:00(\.0{1,9})?)?)?(Z|[-+]00(:?00)?)?)?")
_CLOCK = re.compile(
    r"(?<!0)00?:00(?P<seconds>:00(?P<fraction>[.,]0{1,6})?)?(?P<noon> ?[AP]M)?"
    r"(?P<zone> ?(Z|UTC|GMT))?(?P<offset> ?[-+]00:?00)?(?!0)",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"@|0+|[a-zA-Z]+|.", re.DOTALL)
_LITERALS = {*" -/.,'年月日", "t", "at", "of", "st", "nd", "rd", "th"}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_WORDS = dict.fromkeys(_MONTHS.split(), "%B") | {name[:3]: "%b" for name in _MONTHS.split()}
_WORDS |= dict.fromkeys(_WEEKDAYS.split(), "%A") | {day[:3]: "%a" for day in _WEEKDAYS.split()}
_WORDS["sept"] = "%bt"

# Dates with no day, and those with no separator. `%q` is a quarter.
_WHOLE = [
    (re.compile(shape), template)
    for shape, template in {
        r"0000([-/M])00": r"%Y\1%m",
        r"00/0000|0/0000": "%m/%Y",
        r"00-0000": "%m-%Y",
        r"0000([- ]?)Q0": r"%Y\1Q%q",
        r"Q0([- /])0000": r"Q%q\1%Y",
        r"00000000": "%Y%m%d",
        r"00000000T000000(Z?)": r"%Y%m%dT%H%M%S\1",
    }.items()
]
# What the numbers mean, by the fields: a year of four digits, a short number or a month's name.
_MEANINGS = {
    "Ynn": ["Ymd"],
    "nnY": ["dmY", "mdY"],
    "nnn": ["dmy", "mdy", "ymd"],
    **{fields: [fields.replace("n", "d")] for fields in ("nbY", "bnY", "Ybn", "bY", "Yb")},
    "nbn": ["dby"],
    "bnn": ["bdy"],
}


class Layout(NamedTuple):
    """`formats` has one for each order of day, month and year that the shape allows.

    A column keeps one order for each `separator`, which is empty if the shape leaves no choice.
    """

    formats: dict[str, str]
    separator: str = ""


def shape_of(text: str) -> str:
    return text.translate(_ZEROS) if len(text) <= _LONGEST else ""


@functools.lru_cache(1024)
def layout_of(shape: str) -> Layout | None:
    if _ISO.fullmatch(shape):
        return Layout({"ymd": ISO})
    for pattern, template in _WHOLE:
        if found := pattern.fullmatch(shape):
            return Layout({"ymd": found.expand(template)})
    clock = _CLOCK.search(shape)
    if "@" in shape:
        return None
    tokens = _TOKEN.findall(shape.replace(clock[0], "@", 1) if clock else shape)
    fields = {}  # by their place among the tokens
    for place, token in enumerate(tokens):
        if word := _WORDS.get(token.lower()):
            tokens[place] = word
            if word[1] in "bB":
                fields[place] = "b"
        elif token in ("0", "00", "0000"):
            fields[place] = "Y" if token == "0000" else "n"
        elif clock and token == "@":
            tokens[place] = _clock_format(clock)
        elif token.lower() not in _LITERALS:
            return None
    meanings = _MEANINGS.get("".join(fields.values()))
    if meanings is None or not _is_usual(shape, "".join(fields.values())):
        return None
    formats = {}
    for meaning in meanings:
        numbers = {place: f"%{field}" for place, field in zip(fields, meaning) if field != "b"}
        formats[meaning.lower()] = "".join(numbers.get(*each) for each in enumerate(tokens))
    return Layout(formats, tokens[min(fields) + 1] if len(formats) > 1 else "")


def _is_usual(shape: str, fields: str) -> bool:
    """Three numbers are a date only in a few ways. "1.2.10" is a version, and "3-5-10" a size."""
    if fields == "nnn":
        return re.search(r"(?<!0)(00?/00?/00|00([-.])00\2(00))(?!0)", shape) is not None
    if fields == "bnn":  # and "August 16-20" is a range
        return re.search(r"(?i)[a-z]([-/ ])00?[a-z]*(\1|, )00(?!0)", shape) is not None
    return "b" in fields or re.search(r"0([-/.] ?)00?\1(0)|0年", shape) is not None


def _clock_format(clock: re.Match[str]) -> str:
    parts = [
        "%I:%M" if clock["noon"] else "%H:%M",
        clock["seconds"] and ":%S",
        clock["fraction"] and clock["fraction"][0] + "%f",
        clock["noon"] and clock["noon"][:-2] + "%p",
        clock["zone"],
        clock["offset"] and " " * clock["offset"].startswith(" ") + "%z",
    ]
    return "".join(filter(None, parts))


def instant(text: str, format: str) -> datetime.datetime | None:
    """In UTC, with no zone."""
    try:
        if format == ISO:
            return in_utc(datetime.datetime.fromisoformat(text))
        if "%q" in format:
            text = re.sub(r"Q(\d)", lambda found: f"Q{3 * int(found[1]) - 2}", text)
        moment = in_utc(datetime.datetime.strptime(text, format.replace("%q", "%m")))
    except (ValueError, OverflowError):
        return None
    return moment if _YEARS[0] <= moment.year < _YEARS[1] else None


def in_utc(moment: datetime.datetime) -> datetime.datetime:
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if moment.tzinfo else moment


def instants(texts: list[str], format: str) -> np.ndarray:
    """`instant` for texts of one shape, with NaT for None."""
    if len(texts) <= _FEW_TEXTS or "%q" in format:
        return np.array([instant(text, format) for text in texts], "datetime64[us]")
    parsed = pd.to_datetime(texts, format=format, utc=True, errors="coerce")
    values = parsed.tz_localize(None).to_numpy("datetime64[us]", copy=True)
    if format == ISO:  # nanoseconds, which pandas may count in, do not reach 9999-12-31
        for position in np.flatnonzero(np.isnat(values)):
            values[position] = instant(texts[position], ISO)
        return values
    first, last = (np.datetime64(str(year)) for year in _YEARS)
    return np.where((first <= values) & (values < last), values, np.datetime64("NaT", "us"))
