"""Regular expressions as Go's flanneld takes them."""

import re

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}


def go_regex(text: str) -> str:
    try:
        # Go knows POSIX's classes, and Python would read one as a list of its letters.
        return re.compile(re.sub(r"\[:(\w+):]", lambda m: _POSIX_CLASSES[m[1]], text)).pattern
    except (re.error, KeyError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from error
