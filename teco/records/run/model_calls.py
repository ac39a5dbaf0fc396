"""Calls to a language model, and what they cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """The default is the usage of having called nothing, so `sum(usages, Usage())` works."""

    input_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    output_tokens: int = 0  # reasoning included
    dollars: float | None = 0.0  # None when the price of any part is unknown
    approximate: bool = False  # an endpoint gave no counts, so they come from the length of the text

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            None if self.dollars is None or other.dollars is None else self.dollars + other.dollars,
            self.approximate or other.approximate,
        )


@dataclass(frozen=True)
class Exchange:
    """One answered request. It holds no key, header or address."""

    key: str  # a hash of the model's name, the messages and the tools; equal on every machine
    label: str  # "propose", "write split_rows", "review"
    request: str  # JSON, as sent
    reply: str  # JSON, as received
    usage: Usage
