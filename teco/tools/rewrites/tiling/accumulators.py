"""The code that turns a reduction over a row into one that each lane carries from tile to tile."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from teco.tools.knobs.syntax import argument, called, constant
from teco.tools.rewrites.draft import require
from teco.tools.rewrites.tiling.row_values import operand_of

TILE, START = "ROW_TILE", "tile_start"
_FIRST_VALUES = {
    "sum": "tl.zeros([{}], tl.float32)",
    "max": 'tl.full([{}], -float("inf"), tl.float32)',
    "min": 'tl.full([{}], float("inf"), tl.float32)',
}
_UPDATES = {"sum": "{0} += {1}", "max": "{0} = tl.maximum({0}, {1})", "min": "{0} = tl.minimum({0}, {1})"}
_PLAIN_KEYWORDS = {"input", "axis", "return_indices"}


@dataclass(frozen=True)
class LaneAccumulator:
    before: tuple[str, ...]  # the loop
    updates: tuple[str, ...]  # in each trip, with {} for the tile's values
    result: str  # in the reduction's place


def lane_accumulator(reduction: ast.Call, sizes: Sequence[str], name_for: Callable[[str], str]) -> LaneAccumulator:
    """`sizes` are those of a tile, and `name_for` gives a new variable that ends in a word."""
    kind, lanes = called(reduction).removeprefix("arg"), name_for("lanes")
    first = f"{lanes} = {_FIRST_VALUES[kind].format(', '.join(sizes))}"
    is_method = operand_of(reduction) not in (*reduction.args, *(each.value for each in reduction.keywords))
    with_index = argument(reduction, 2 - is_method, "return_indices") if kind == called(reduction) != "sum" else None
    if kind == called(reduction) and (not with_index or constant(with_index) == 0):
        options = [each for each in reduction.args + reduction.keywords if operand_of(reduction) not in ast.walk(each)]
        result = f"tl.{kind}({', '.join([lanes, *map(ast.unparse, options)])})"
        return LaneAccumulator((first,), (_UPDATES[kind].format(lanes, "{}"),), result)
    require(len(sizes) == 1 and (not with_index or constant(with_index) == 1))
    passed = len(reduction.args) + is_method  # beyond these, they say how ties are broken, and keep axes
    require(passed <= 2 + bool(with_index) and {each.arg for each in reduction.keywords} <= _PLAIN_KEYWORDS)
    places, tile, wins = name_for("places"), name_for("tile"), name_for("wins")
    updates = (
        f"{tile} = {{}}",
        f"{wins} = {tile} {'>' if kind == 'max' else '<'} {lanes}  # of equal values, the first stays",
        *_taking(wins, tile, lanes, places),
    )
    best, index = _best_and_index(kind, lanes, places)
    return LaneAccumulator(
        (first, f"{places} = tl.arange(0, {TILE})"), updates, f"({best}, {index})" if with_index else index
    )


def _best_and_index(kind: str, lanes: str, places: str) -> tuple[str, str]:
    best = f"tl.{kind}({lanes}, axis=0)"
    return best, f"tl.min(tl.where({lanes} == {best}, {places}, 2**31 - 1), axis=0)"


def argmax_results(loop: ast.For, lanes: str, places: str) -> tuple[str, str] | None:
    """The expressions for the best value and its index, if `lane_accumulator` wrote these two variables' updates."""
    for compare, *updates in zip(loop.body, loop.body[1:], loop.body[2:], strict=False):
        match compare:
            case ast.Assign(
                [ast.Name(wins)], ast.Compare(ast.Name(tile), [ast.Gt() | ast.Lt() as op], [ast.Name(old)])
            ):
                if old == lanes and tuple(map(ast.unparse, updates)) == _taking(wins, tile, lanes, places):
                    return _best_and_index("max" if isinstance(op, ast.Gt) else "min", lanes, places)
    return None


def _taking(wins: str, tile: str, lanes: str, places: str) -> tuple[str, str]:
    return (
        f"{lanes} = tl.where({wins}, {tile}, {lanes})",
        f"{places} = tl.where({wins}, {START} + tl.arange(0, {TILE}), {places})",
    )
