"""A recording's tags, as users write them: `model=v3,board=a53`. This imports no `construct`."""

import re
from collections.abc import Iterable

MAX_TAGS = 64
MAX_VALUE = 200
_KEY = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"


def parse_tags(text: str) -> dict[str, str]:
    pairs = []
    for item in filter(str.strip, text.split(",")):
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"the tag {item!r} is not KEY=VALUE")
        pairs.append((key.strip(), value.strip()))
    return check_tags(pairs)


def check_tags(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    tags = dict(pairs)
    if len(tags) > MAX_TAGS:
        raise ValueError(f"there are {len(tags)} tags; the limit is {MAX_TAGS}")
    for key, value in tags.items():
        if not re.fullmatch(_KEY, key):
            raise ValueError(f"the tag name {key[:80]!r} is not 1 to 64 letters, digits, `_`, `.` and `-`")
        if len(value) > MAX_VALUE:
            raise ValueError(f"the value of the tag {key!r} has {len(value)} characters; the limit is {MAX_VALUE}")
    return tags
