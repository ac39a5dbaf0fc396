"""Shape ops: broadcast, reshape, transpose, join, split, gather and the like."""

from collections.abc import Callable

import numpy as np

from teco.worker.interpreter.number_formats import Array, Operation, identity
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.interpreter.parsing.syntax import integers


def stretch(value: Array, shape: tuple[int, ...]) -> Array:
    """Carries out a lazy broadcast, to exactly this shape."""
    if value.shape == shape:
        return value
    result = np.empty(shape, value.dtype)  # several times faster than np.broadcast_to on small blocks
    result[...] = value
    return result


def fill_out(value: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts a block to its full shape, and keeps its leading axis of programs."""
    return stretch(value, (value.shape[0] if value.ndim else 1, *shape))


def fill_out_together(values: tuple[Array, ...], shape: tuple[int, ...]) -> list[Array]:
    programs = max(value.shape[0] if value.ndim else 1 for value in values)
    return [stretch(value, (programs, *shape)) for value in values]


def _splat(op: Op) -> Operation:
    shape = (-1,) + (1,) * len(op.result.type.shape)
    return lambda value: value.reshape(shape) if value.ndim else value


def _expand_dims(op: Op) -> Operation:
    index = (slice(None),) * (int(op.attributes["axis"]) + 1) + (None,)
    return lambda value: value[index] if value.ndim else value


def _reshape(op: Op) -> Operation:
    source, target = op.operands[0].type.shape, (-1, *op.result.type.shape)
    return lambda value: fill_out(value, source).reshape(target) if value.ndim else value


def _transpose(op: Op) -> Operation:
    order = (0, *(axis + 1 for axis in integers(op.attributes.get("order", "1, 0"))))
    return lambda value: value.transpose(order) if value.ndim else value


def _join(op: Op) -> Operation:
    shape = op.operands[0].type.shape
    return lambda *halves: np.stack(fill_out_together(halves, shape), axis=-1)


def _split(op: Op) -> Operation:
    return lambda value: (value[..., 0], value[..., -1]) if value.ndim else (value, value)


def _concatenate(op: Op) -> Operation:
    shape = op.operands[0].type.shape
    return lambda *halves: np.concatenate(fill_out_together(halves, shape), axis=1)


def _make_range(op: Op) -> Operation:
    lanes = np.arange(int(op.attributes["start"]), int(op.attributes["end"]), dtype=np.int32)[None]
    return lambda: lanes


def _gather(op: Op) -> Operation:
    source_shape, axis = op.operands[0].type.shape, int(op.attributes["axis"])

    def gather(source: Array, indices: Array) -> Array:
        # What an out-of-range index gives is undefined, but it reads no memory, so it is no hazard.
        inside = fill_out(indices, op.result.type.shape).astype(np.intp) % source_shape[axis]
        return np.take_along_axis(fill_out(source, source_shape), inside, axis + 1)

    return gather


def _histogram(op: Op) -> Operation:
    shape, bins = op.operands[0].type.shape, op.result.type.size

    def histogram(*operands: Array) -> Array:
        values, *mask = fill_out_together(operands, shape)
        counted = (values >= 0) & (values < bins) & (mask[0] if mask else True)
        slots = values + np.arange(len(values))[:, None] * bins
        return np.bincount(slots[counted], minlength=len(values) * bins).astype(np.int32).reshape(-1, bins)

    return histogram


# Each lane of the result is a lane of an operand.
REARRANGEMENTS: dict[str, Callable[[Op], Operation]] = {
    "tt.splat": _splat,
    "tt.unsplat": _reshape,
    "tt.broadcast": lambda op: identity,
    "tt.expand_dims": _expand_dims,
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.join": _join,
    "tt.split": _split,
    "tt.cat": _concatenate,
}
BUILDERS = {**REARRANGEMENTS, "tt.make_range": _make_range, "tt.gather": _gather, "tt.histogram": _histogram}
