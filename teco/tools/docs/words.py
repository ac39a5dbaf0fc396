"""Splits text into stemmed words without stop words, for searching and for finding duplicates."""

import re

# Negations, comparisons, numbers and operators are absent on purpose: they turn a claim into its opposite.
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the this that these those it its is are be been being do does you your we our i how what which "
        "of to in on for with as at by and should must always please",
    )
)
_WORD = re.compile(r"(?<![\w)])-(?=\w)\w+|\w+|[<>=]=?|!=|[*/+%]")
_ENDING = re.compile(r"(?<=[a-z]{3})(?:ing|ed|es|e|(?<!s)s)$")


def content_words(text: str) -> list[str]:
    """In order, in lower case, and without their endings."""
    return [_ENDING.sub("", word) for word in _WORD.findall(text.casefold()) if word not in _STOP_WORDS]
