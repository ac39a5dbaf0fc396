"""The interpreter's entry points: load a kernel, run it, or check only its addresses."""

import itertools
from collections.abc import Callable, Container, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from teco.records.jobs.probe import MaskedFill
from teco.records.kernel import Hazard, IntegerSum, LossyStep
from teco.worker.interpreter.address_check import AddressSlice, AddressTracer
from teco.worker.interpreter.compiler import Program
from teco.worker.interpreter.dataflow import ATOMICS, LOADS, STORES, Dataflow
from teco.worker.interpreter.errors import UnsupportedKernel
from teco.worker.interpreter.hazards import HazardLog, ProgramId
from teco.worker.interpreter.inspection.guards import GuardSite, find_guards
from teco.worker.interpreter.inspection.hints import has_hint, testing_hint
from teco.worker.interpreter.inspection.rounding import find_roundings, nudging
from teco.worker.interpreter.inspection.state import LaunchInspection
from teco.worker.interpreter.inspection.sums import find_integer_sums
from teco.worker.interpreter.launch import LaunchState
from teco.worker.interpreter.memory import Argument, Buffer, Pointer
from teco.worker.interpreter.number_formats import Operation, scalar
from teco.worker.interpreter.ops import dot
from teco.worker.interpreter.ops.descriptors import Descriptor
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.interpreter.parsing.parser import ParseError, parse_module
from teco.worker.interpreter.pointers import PointerOrigins, item_size
from teco.worker.interpreter.precision import find_lossy_steps
from teco.worker.interpreter.schedule import Grouping, largest_block

_RISKY_INTEGER = 1 << 16  # two of these multiply to something that wraps all the way round


class IrKernel:
    """A parsed kernel, and what its IR alone tells. An unsupported op is refused only when the kernel is run."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self.name = flow.module.entry.name
        self.location = flow.module.entry.location
        self.parameters = flow.module.entry.arguments
        self.largest_block = largest_block(flow)
        writes = [op for op in flow.ops if op.name in STORES or op.name in ATOMICS]
        reads = [op for op in flow.ops if op.name in LOADS]
        # "Indirectly" is through addresses held as integers, which may lead to any tensor at all.
        self.written_arguments, self.writes_indirectly = flow.arguments_behind(writes)
        self.read_arguments, self.reads_indirectly = flow.arguments_behind(reads)

    @cached_property
    def lossy_steps(self) -> tuple[LossyStep, ...]:
        return find_lossy_steps(self._flow)

    @cached_property
    def integer_sums(self) -> tuple[IntegerSum, ...]:
        return tuple(find_integer_sums(self._flow))

    @cached_property
    def guards(self) -> list[GuardSite]:
        return [guard for guard in find_guards(self._flow) if not has_hint(guard.op)]

    @cached_property
    def roundings(self) -> list[Op]:
        return find_roundings(self._flow)

    @cached_property
    def _program(self) -> Program:
        return Program(self._flow, self._inspectors)

    @cached_property
    def _program_with_coverage(self) -> Program:
        dots = {op: dot.watching for op in self._flow.outer_ops() if op.name == "tt.dot"}
        return Program(self._flow, {**{guard.op: guard.watching for guard in self.guards}, **dots, **self._inspectors})

    @property
    def _inspectors(self) -> dict[Op, Callable[[Operation], Operation]]:
        hints = {op: partial(testing_hint, op) for op in self._flow.outer_ops() if has_hint(op)}
        return {**dict.fromkeys(self.roundings, nudging), **hints}

    @cached_property
    def _grouping(self) -> Grouping:
        return Grouping(self._flow)

    @cached_property
    def _address_slice(self) -> AddressSlice:
        return AddressSlice(self._flow)


@lru_cache(maxsize=256)
def load_kernel(ttir: str) -> IrKernel:
    try:
        return IrKernel(Dataflow(parse_module(ttir)))
    except ParseError as error:
        raise UnsupportedKernel(str(error)) from error


def run_kernel(
    kernel: IrKernel,
    grid: tuple[int, int, int],
    arguments: Sequence[Argument],
    *,
    masked_fill: MaskedFill = "zero",
    find_buffer: Callable[[int], Buffer | None] | None = None,
    deadline: float | None = None,
    inspection: LaunchInspection | None = None,
) -> tuple[Hazard, ...]:
    """Runs every program on the buffers' contents.

    `arguments` are those of the TTIR function, without constexprs and specialised ones. `masked_fill` is what
    a masked load without `other` gives. `find_buffer` resolves addresses that were held as integers, and
    `deadline` is a reading of time.monotonic().
    """
    origins, log = PointerOrigins(find_buffer), HazardLog(kernel.name)
    written = None if kernel.writes_indirectly else _buffers(arguments, kernel.written_arguments)
    read = None if kernel.reads_indirectly else _buffers(arguments, kernel.read_arguments)
    launch = LaunchState(_checked(grid), origins, log, masked_fill, deadline, written, read)
    launch.inspection = inspection or launch.inspection
    program = kernel._program_with_coverage if launch.inspection.covers_guards else kernel._program
    with np.errstate(all="ignore"):
        run_group = program.prepare(launch, _bind(kernel, arguments, origins))
        for programs in kernel._grouping.groups(launch.grid):
            launch.start(programs)
            run_group()
    # Tracking int32 overflow would slow every launch, so it is done afterwards, and only where one is plausible.
    suspects = log.stray_programs + (_corners(grid) if any(map(_may_wrap, arguments)) else [])
    overflows = [h for h in _trace(kernel, grid, arguments, suspects) if h.kind == "int32_overflow"]
    explained = {hazard.line for hazard in overflows}
    return (*overflows, *(h for h in log.hazards if h.kind != "out_of_bounds" or h.line not in explained))


def check_addresses(kernel: IrKernel, grid: tuple[int, int, int], arguments: Sequence[Argument]) -> tuple[Hazard, ...]:
    """Checks the programs at the grid's corners, in the first and last iterations of their loops.

    Nothing is written. Buffers need no contents; those that have some, and that the kernel does not write,
    are read for indices and lengths. Accesses that depend on anything else in memory are skipped.
    """
    return _trace(kernel, grid, arguments, _corners(_checked(grid)))


def _checked(grid: Sequence[int]) -> ProgramId:
    x, y, z = map(int, grid)
    if min(x, y, z) < 0:
        raise ValueError(f"the grid {tuple(grid)} has a negative size")
    return x, y, z


def _corners(grid: ProgramId) -> list[ProgramId]:
    ends = [sorted({0, size - 1}) if size else [] for size in grid]
    return [(x, y, z) for x, y, z in itertools.product(*ends)]


def _may_wrap(argument: Argument) -> bool:
    if isinstance(argument, Pointer):
        return argument.buffer.nbytes >= 2**31
    return isinstance(argument, int) and abs(argument) >= _RISKY_INTEGER


def _buffers(arguments: Sequence[Argument], positions: Container[int]) -> set[Buffer]:
    return {a.buffer for i, a in enumerate(arguments) if i in positions and isinstance(a, Pointer)}


def _trace(
    kernel: IrKernel, grid: ProgramId, arguments: Sequence[Argument], programs: Sequence[ProgramId]
) -> tuple[Hazard, ...]:
    if not programs:
        return ()
    origins, log = PointerOrigins(None), HazardLog(kernel.name)
    written = _buffers(arguments, range(len(arguments)) if kernel.writes_indirectly else kernel.written_arguments)
    with np.errstate(all="ignore"):
        values = _bind(kernel, arguments, origins, resolve_integers=False)
        most_bytes = max((each.buffer.nbytes for each in arguments if isinstance(each, Pointer)), default=0)
        tracer = AddressTracer(kernel._address_slice, grid, origins, written, log, most_bytes)
        if any(map(_may_wrap, arguments)):
            x, y, z = (tracer.last_busy(axis, values) + 1 for axis in range(3))
            programs = [*programs, *_corners((x, y, z))]
        for program in dict.fromkeys(programs):
            tracer.follow(program, values)
    return log.hazards


def _bind(
    kernel: IrKernel, arguments: Sequence[Argument], origins: PointerOrigins, *, resolve_integers: bool = True
) -> list[Any]:
    if len(arguments) != len(kernel.parameters):
        raise ValueError(f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}")
    values: list[Any] = []
    for parameter, argument in zip(kernel.parameters, arguments, strict=True):
        type_ = parameter.type
        if isinstance(argument, Pointer) and (type_.is_pointer or type_.container):
            # Triton before 3.5 numbers the arguments in the IR, so only the buffer has a useful name there.
            is_numbered = parameter.name.removeprefix("arg").isdigit()
            name = argument.buffer.name if is_numbered else parameter.name
            values.append(origins.add(f"`{name}`", argument, item_size(type_)))
        elif isinstance(argument, Pointer) or type_.container:
            raise ValueError(f"argument {parameter.name} of {kernel.name} has the wrong kind of value")
        elif type_.is_pointer:
            address = scalar(argument, "i64")
            values.append(origins.from_integers(address, item_size(type_)) if resolve_integers else None)
        else:
            values.append(scalar(argument, type_.element))
    for position, parameter in enumerate(kernel.parameters):
        if parameter.type.container:  # a descriptor made on the host is followed by its shape and strides
            rank = len(parameter.type.shape)
            sizes = values[position + 1 : position + 1 + 2 * rank]
            values[position] = Descriptor(values[position], sizes[:rank], sizes[rank:], parameter.type.shape)
    return values
