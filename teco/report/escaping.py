"""Makes hidden characters in text from users and models visible to a reviewer."""

import re

# Control characters, halves of surrogate pairs, and marks that reorder or hide what follows them.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """The text with those characters written as escape sequences."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
