import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

Column = tuple[int, ...]  # one integer, in each of the calls
# How far checks may resize: each size alone, sizes that are multiples of each other together, or not at all.
Freedom = Literal["free", "tied", "fixed"]

_LARGEST_FACTOR = 16
_WIDE = 16  # smaller sizes count batches or heads, and divide others by chance


def identifier(path: str, taken: Iterable[str]) -> str:
    name, used = re.sub(r"\W+", "_", path).strip("_"), set(taken)
    while name in used:
        name += "_"
    return name


class Sizes:
    """The size parameters of an `inputs` function. Dimensions that are equal in every call share one."""

    def __init__(
        self,
        named: Sequence[tuple[str, Column]],
        freedom: Freedom,
        taken: Iterable[str],
        factors: Collection[int] = (),
        table_lengths: Collection[Column] = (),
    ) -> None:
        """`factors` are the call's own integers, such as the size of a quantisation block. `table_lengths` are the
        dimensions that only integer tensors have."""
        self._table_lengths = table_lengths
        self._factors = factors
        self._expressions: dict[Column, str] = {}
        names: dict[Column, str] = {}
        for name, column in named:
            if max(column) > 1 and freedom != "fixed":
                names.setdefault(column, identifier(name, [*taken, *names.values()]))
        for column in sorted(names):
            self._expressions[column] = self._derived(column, freedom) or names[column]
        self.parameters = {name: column for column, name in names.items() if self._expressions[column] == name}

    def find(self, column: Column) -> str | None:
        return self._expressions.get(column)

    def spell(self, column: Column) -> str:
        return self._expressions.get(column, str(column[0]))

    def limits_of(self, highest: Column) -> list[str]:
        """Upper bounds for integers up to `highest`: every size that they might index, or count up to."""
        return list(dict.fromkeys(size if room else f"{size} + 1" for size, room in self._at_least(highest)))

    def clamped(self, code: str, column: Column) -> str:
        """A length or a position, kept inside every size that it stayed inside, so that those can shrink."""
        limits = [f"max(1, {size} - 1)" if room else size for size, room in self._at_least(column)]
        return f"min({', '.join([code, *limits])})" if limits else code

    def _at_least(self, values: Column) -> Iterator[tuple[str, int]]:
        """The code of each size that is at least the value in every call, and the least by which it exceeds it."""
        for column, code in self._expressions.items():
            if (room := min(size - value for size, value in zip(column, values, strict=True))) >= 0:
                yield code, room

    def _derived(self, column: Column, freedom: Freedom) -> str | None:
        before = self.find(tuple(size - 1 for size in column))
        if before and (column in self._table_lengths or len(set(column)) > 1):  # offsets have batch + 1 entries
            return f"{before} + 1"
        if freedom != "tied":
            return None
        multiples: dict[int, str] = {}
        for smaller, code in reversed(self._expressions.items()):
            factor = column[0] // max(smaller[0], 1)
            if column == tuple(size * factor for size in smaller):
                multiples[factor] = code
        for factor, code in multiples.items():
            # Sizes that move together from call to call are no coincidence.
            if (factor in self._factors and factor >= _WIDE) or len(set(column)) > 1:
                return times(factor, code)
        for (one, first), (other, second) in itertools.combinations(self._expressions.items(), 2):
            if len(set(column)) > 1 and column == tuple(a * b for a, b in zip(one, other, strict=True)):
                return " * ".join(f"({each})" if "+" in each else each for each in (first, second))
        likely = (item for item in multiples.items() if item[0] <= min(_LARGEST_FACTOR, column[0] // _WIDE))
        return next((times(*item) for item in likely), None)


def times(factor: int, spelling: str) -> str:
    if spelling.isdecimal():
        return str(factor * int(spelling))
    if (product := re.fullmatch(r"(\d+) \* (\w+)", spelling)) is not None:
        return f"{factor * int(product[1])} * {product[2]}"
    return f"{factor} * ({spelling})" if "+" in spelling else f"{factor} * {spelling}"
