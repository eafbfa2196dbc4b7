"""The `%tokens%` that the prefixes of ComfyUI's own Save nodes take."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping

TIMES = {"year": "yyyy", "month": "MM", "day": "dd", "hour": "hh", "minute": "mm", "second": "ss"}
DATE_FIELDS = {"d": "%d", "M": "%m", "h": "%H", "m": "%M", "s": "%S"}


def with_values(prefix: str, values: Mapping[str, object]) -> str:
    """Fills in such tokens as `%width%` and `%KSampler.seed%`. A value never makes a folder."""
    for name, value in values.items():
        prefix = prefix.replace(f"%{name}%", re.sub(r'[/?<>\\:*|"%\x00-\x1f\x7f]', "_", str(value)))
    return prefix


def with_time(prefix: str) -> str:
    """Fills in `%year%` to `%second%`, and `%date:yyyy-MM-dd%`."""
    now = time.localtime()

    def field(match: re.Match[str]) -> str:
        letters = match[0]
        if letters[0] == "y":
            return str(now.tm_year)[-len(letters) :]
        return str(int(time.strftime(DATE_FIELDS[letters[0]], now))).zfill(len(letters))

    def token(match: re.Match[str]) -> str:
        return re.sub(r"yyyy|yy|([dMhms])\1?", field, match[1] or TIMES[match[2]])

    return re.sub(f"%(?:date:([^%]+)|({'|'.join(TIMES)}))%", token, prefix)
