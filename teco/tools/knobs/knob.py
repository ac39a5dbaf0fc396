import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from teco.records.calls import Scalar
from teco.records.profile import CaseProfile, Launch
from teco.records.run.strategy import Config
from teco.tools.knobs.autotune import LAUNCH_OPTIONS, Autotuner
from teco.tools.knobs.edits import SourceEditor, drop_unused
from teco.tools.knobs.footprint import Footprint
from teco.tools.knobs.module import KernelModule, LaunchSite
from teco.tools.knobs.settings import Setting, write
from teco.tools.knobs.syntax import find_all, stored

Kind = Literal["tile", "group", "num_warps", "num_stages"]  # a group is how many tiles share data in L2


@dataclass(frozen=True)
class KnobUse:
    """A kernel argument that a knob sets."""

    site: LaunchSite
    parameter: str
    divides_grid: bool = False
    trip_counts: tuple[str, ...] = ()  # the other arguments that the host computes by dividing by it
    multiplies_grid: bool = False  # it counts the programs that share a loop
    sm_axis: int | None = None  # it is no argument then, but multiplies the count of SMs that sizes this grid axis
    sm_programs: float = 0.0  # on that axis, at a factor of 1

    def seen_in(self, launch: Launch) -> int | None:
        if self.sm_axis is not None:
            return math.ceil(launch.grid[self.sm_axis] / self.sm_programs) if self.sm_programs else None
        value = (launch.constants | launch.options).get(self.parameter)
        return value if type(value) is int else None


@dataclass(frozen=True)
class Knob:
    """One number that may be tuned, with the values to try and the edits that set it."""

    name: str  # "BLOCK_M" in a file with one kernel, otherwise "attention_kernel.BLOCK_M"
    kind: Kind
    values: tuple[int, ...]
    uses: tuple[KnobUse, ...]
    settings: tuple[Setting, ...] = ()  # none when it is autotuned, or left to Triton's default
    autotuner: Autotuner | None = None
    capped: bool = False  # the value is a limit: smaller inputs get smaller blocks

    @property
    def family(self) -> str:
        return "warps_and_stages" if self.kind in LAUNCH_OPTIONS else "tile_sizes"


@dataclass(frozen=True)
class Knobs:
    """All the knobs of one source."""

    module: KernelModule
    knobs: tuple[Knob, ...]
    footprints: Mapping[LaunchSite, Footprint]  # of every site that was launched
    autotuned: Mapping[Autotuner, Mapping[str, Scalar]]  # what stays when only some of a list's keys are set
    divisible: tuple[tuple[str, str], ...] = ()  # the first knob must be a multiple of the second
    left_alone: tuple[str, ...] = ()  # what might have been a knob, and why it is none

    def resolve(self, hint: Config) -> Config:
        """A recalled config in this source's names. A similar file's kernel may be called something else."""
        kernels = {site.kernel.name for site in self.module.sites}
        config = {}
        for knob in self.knobs:
            parameter = knob.name.rpartition(".")[2]
            parts = [(name.rpartition("."), value) for name, value in hint.items()]
            similar = [value for (kernel, _, last), value in parts if last == parameter and kernel not in kernels]
            value = hint.get(knob.name, similar[0] if len(set(similar)) == 1 else None)
            if value in knob.values:
                config[knob.name] = int(value)
        return config

    def seen_in(self, profiles: Sequence[CaseProfile]) -> Config:
        """The values that another version of the source launched its kernels of the same names with."""
        config = {}
        for knob in self.knobs:
            use = knob.uses[0]
            launches = (each for p in profiles for each in p.launches if each.kernel.function == use.site.kernel.name)
            values = {value for launch in launches if (value := use.seen_in(launch))}
            if len(values) == 1 or (values and knob.capped):
                config[knob.name] = max(values)
        return config

    def arguments_ignored_by(self, source: str) -> list[str]:
        """The target's arguments that are knobs, and to which another version of the source assigns."""
        other = KernelModule(source)
        assigned = {other.name_of(each): stored(each) for each in find_all(other.tree, ast.FunctionDef)}
        return [
            setting.variable
            for knob in self.knobs
            for setting in knob.settings
            if setting.overrides_caller
            and isinstance(target := self.module.scope(setting.node), ast.FunctionDef)
            and setting.variable in assigned.get(self.module.name_of(target), ())
        ]

    def apply(self, config: Config) -> str:
        editor = SourceEditor(self.module.source)
        pinned: dict[Autotuner, dict[str, Scalar]] = {}
        values: dict[Setting, int] = {}
        keywords: dict[ast.Call, dict[str, str]] = {}
        for knob in self.knobs:
            if knob.name not in config:
                continue
            value = config[knob.name]
            values |= dict.fromkeys(knob.settings, value)
            for use in knob.uses:
                if knob.autotuner:
                    pinned.setdefault(knob.autotuner, dict(self.autotuned[knob.autotuner]))[use.parameter] = value
                elif not knob.settings:
                    keywords.setdefault(use.site.call, {})[use.parameter] = str(value)
        write(editor, values)
        for tuner, chosen in pinned.items():
            tuner.pin(editor, chosen)
        for call, added in keywords.items():
            editor.add_keywords(call, added)
        return drop_unused(self.module.tree, editor.result())
