"""Reads from the TTGIR the thread layout of each access, and which dots do not use tensor cores."""

import re
from dataclasses import dataclass, field
from typing import Literal

from teco.worker.interpreter.parsing.nodes import IrModule, Type
from teco.worker.interpreter.parsing.parser import ParseError, parse_module

Kind = Literal["load", "store", "atomic"]

KINDS: dict[str, Kind] = {
    "tt.load": "load",
    "tt.descriptor_load": "load",
    "ttg.async_copy_global_to_local": "load",
    "triton_gpu.async_copy_global_to_local": "load",
    "tt.store": "store",
    "tt.descriptor_store": "store",
    "tt.atomic_rmw": "atomic",
    "tt.atomic_cas": "atomic",
    "tt.descriptor_reduce": "atomic",
}


@dataclass(frozen=True)
class ThreadLayout:
    """A blocked layout, with one entry for each axis of a tile. `order` lists the axes, fastest-varying first."""

    elements_per_thread: tuple[int, ...]
    lanes: tuple[int, ...]
    order: tuple[int, ...]


@dataclass
class Layouts:
    accesses: dict[tuple[Kind, int, tuple[int, ...]], list[ThreadLayout]] = field(default_factory=dict)
    fma_dot_lines: set[int] = field(default_factory=set)


def read_layouts(ttgir: str) -> Layouts:
    """Accesses are keyed by kind, source line and shape. What is missing is later taken to be ideal."""
    layouts = Layouts()
    try:
        module = parse_module(ttgir)
    except ParseError:
        return layouts
    for function in module.functions.values():
        for op in function.body.walk():
            if op.name == "tt.dot" and _blocked(module, op.result.type):
                layouts.fma_dot_lines.add(op.line)
            elif op.name in KINDS and (layout := _blocked(module, op.operands[0].type)):
                key = (KINDS[op.name], op.line, op.operands[0].type.shape)
                layouts.accesses.setdefault(key, []).append(layout)
    return layouts


def _blocked(module: IrModule, tensor: Type) -> ThreadLayout | None:
    text = module.aliases.get(tensor.encoding, tensor.encoding)
    if not re.match(r"#\w+\.blocked<", text):
        return None
    lists = {name: tuple(map(int, items.split(","))) for name, items in re.findall(r"(\w+) = \[([\d, ]+)\]", text)}
    return ThreadLayout(lists["sizePerThread"], lists["threadsPerWarp"], lists["order"])
