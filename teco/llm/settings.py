"""Which model to call, and where. Quick to import, unlike client.py."""

import math
from dataclasses import dataclass, field

from teco.records.errors import InputError


@dataclass(frozen=True)
class Price:
    """Dollars for a million tokens."""

    input: float
    output: float
    cached: float | None = None  # None: as for other input

    @classmethod
    def parse(cls, text: str) -> "Price":
        """From "INPUT,OUTPUT" or "INPUT,OUTPUT,CACHED"."""
        try:
            rates = [float(part.strip().removeprefix("$")) for part in text.split(",")]
        except ValueError:
            rates = []
        if len(rates) not in (2, 3) or not all(0 <= rate < math.inf for rate in rates):
            raise InputError(
                f"a price is INPUT,OUTPUT or INPUT,OUTPUT,CACHED in dollars per million tokens, not {text!r}"
            )
        return cls(*rates)


@dataclass(frozen=True)
class ModelSettings:
    model: str
    base_url: str | None = None  # None: OPENAI_BASE_URL, else OpenAI's own service
    api_key: str | None = field(default=None, repr=False)  # None: OPENAI_API_KEY, else no key
    price: Price | None = None  # None: the provider's own figure, else the built-in table, else unknown
    timeout_s: float = 300.0  # for one call, retries included
    max_output_tokens: int = 16_384  # for one reply, reasoning included
