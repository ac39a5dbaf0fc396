"""Model prices, and the tokens and dollars that a reply used."""

import math
import re
from typing import Any

from teco.llm.settings import ModelSettings, Price
from teco.records.run.model_calls import Usage

# List prices of late 2025, in dollars per million input, output and cached input tokens. Add a model in lower case,
# without a vendor's prefix or a date. Open-weight models are absent: their price depends on the host.
_LIST_PRICES = {
    "gpt-4o": Price(2.5, 10, 1.25),
    "gpt-4o-mini": Price(0.15, 0.6, 0.075),
    "gpt-4.1": Price(2, 8, 0.5),
    "gpt-4.1-mini": Price(0.4, 1.6, 0.1),
    "gpt-5": Price(1.25, 10, 0.125),
    "gpt-5-mini": Price(0.25, 2, 0.025),
    "o3": Price(2, 8, 0.5),
    "o4-mini": Price(1.1, 4.4, 0.275),
    "claude-haiku-4-5": Price(1, 5, 0.1),
    "claude-sonnet-4-5": Price(3, 15, 0.3),
    "claude-opus-4-5": Price(5, 25, 0.5),
    "gemini-2.5-flash": Price(0.3, 2.5, 0.03),
    "gemini-2.5-pro": Price(1.25, 10, 0.125),
}
_CHARACTERS_PER_TOKEN = 3  # low for prose and about right for code, so a budget errs on the safe side


def price_of(settings: ModelSettings) -> Price | None:
    """Only a vendor's prefix and a date are ignored: "gpt-5-pro" is not priced as "gpt-5"."""
    name = re.sub(r"-(\d{4}-\d\d-\d\d|\d{8})$", "", settings.model.lower().rpartition("/")[2])
    return settings.price or _LIST_PRICES.get(name)


def usage_of(reported: Any, sent: str, received: str, settings: ModelSettings) -> Usage:
    """`reported` is a reply's "usage", which providers fill in differently or leave out."""
    input_tokens, output_tokens = _number(reported, "prompt_tokens"), _number(reported, "completion_tokens")
    if approximate := (not input_tokens or output_tokens is None):
        input_tokens = math.ceil(len(sent) / _CHARACTERS_PER_TOKEN)
        output_tokens = math.ceil(len(received) / _CHARACTERS_PER_TOKEN)
    else:
        # Some providers bill reasoning as output, yet count it only in the total.
        output_tokens = max(output_tokens, (_number(reported, "total_tokens") or 0) - input_tokens)
    cached = _number(reported, "prompt_tokens_details", "cached_tokens")
    cached = min(cached or _number(reported, "prompt_cache_hit_tokens") or 0, input_tokens)

    dollars = None if settings.price else _number(reported, "cost")
    if dollars is None and (price := price_of(settings)):
        cached_rate = price.input if price.cached is None else price.cached
        fresh = input_tokens - cached
        dollars = (fresh * price.input + cached * cached_rate + output_tokens * price.output) / 1e6
    return Usage(int(input_tokens), int(cached), int(output_tokens), dollars, approximate)


def _number(data: Any, *path: str) -> float | None:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return float(data) if type(data) in (int, float) and 0 <= data < 1e12 else None
