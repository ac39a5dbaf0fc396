"""A judge that runs a source's host code against stand-ins for Triton, and times it by a given function."""

import inspect
import sys
import traceback
import types
from unittest import mock

from teco.records.calls import Call
from teco.records.kernel import Location
from teco.records.profile import CaseProfile, ChosenConfig, Launch
from teco.records.timing import Duration
from teco.records.verdict import Fault, Verdict
from teco.records.work import KernelWork, Resources
from teco.records.workload import Case, Target, TimedCase, Workload


class Config:
    def __init__(self, kwargs, pre_hook=None, **options):
        self.kwargs, self.pre_hook, self.options = kwargs, pre_hook, options

    def record(self):
        return ChosenConfig(0, self.kwargs, pre_hook=self.pre_hook and self.pre_hook.__qualname__)


class Kernel:
    def __init__(self, function, launches, dtype):
        self.function, self.launches, self.dtype = function, launches, dtype
        self.configs, self.heuristics = [], {}

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.launch(grid, args, kwargs)

    def launch(self, grid, args, kwargs):
        config = self.configs[0] if self.configs else Config({})
        declared = inspect.signature(self.function).parameters
        values = {name: item.default for name, item in declared.items() if item.default is not item.empty}
        values |= dict(zip(declared, args, strict=False)) | dict(**kwargs, **config.kwargs, **config.options)
        if config.pre_hook:
            config.pre_hook(values)
        for name, rule in self.heuristics.items():
            values[name] = rule(values)
        constants = {name: values[name] for name, item in declared.items() if item.annotation == "constexpr"}
        resources = Resources(32, 0, 0, values.get("num_warps", 4), values.get("num_stages", 3))
        grid = (*(grid(values) if callable(grid) else grid), 1, 1)[:3]
        frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename == "kernel.py"]
        launch = Launch(
            kernel=Location("kernel.py", 0, self.function.__name__),
            chain=tuple(Location("kernel.py", frame.f_lineno, frame.f_code.co_name) for frame in reversed(frames)),
            grid=grid,
            constants=constants,
            scalars={name: values[name] for name in declared if name not in constants and type(values[name]) is int},
            pointers={name: self.dtype for name in declared if isinstance(values[name], mock.Mock)},
            resources=resources,
            binary=repr((self.function.__name__, constants, resources)),
            work=KernelWork(grid[0] * grid[1] * grid[2]),
            autotuned=bool(self.configs),
            config=config.record() if self.configs else None,
        )
        self.launches.append(launch)


def launches_of(source, *sizes, dtype="float16"):
    """What `run(tensor, *sizes)` launches."""
    launches = []

    def setter(attribute):
        return lambda value=None, **more: lambda kernel: setattr(kernel, attribute, value or more[attribute]) or kernel

    language = mock.Mock(constexpr="constexpr")
    triton = types.SimpleNamespace(
        language=language,
        jit=lambda function: Kernel(function, launches, dtype),
        autotune=setter("configs"),
        heuristics=setter("heuristics"),
        Config=Config,
        cdiv=lambda a, b: -(-a // b),
        next_power_of_2=lambda n: 1 << (n - 1).bit_length(),
    )
    namespace = {"triton": triton, "tl": language, "torch": mock.Mock()}
    with mock.patch.dict(sys.modules, triton=triton):
        exec(compile(source.removeprefix("\ufeff"), "kernel.py", "exec"), namespace)
    namespace["run"](mock.Mock(), *sizes)
    return tuple(launches)


def settings(launches):
    """Everything that a config can set, as the kernels saw it."""
    values = {}
    for launch in launches:
        values |= launch.constants | {
            "num_warps": launch.resources.num_warps,
            "num_stages": launch.resources.num_stages,
        }
    return values


class FakeJudge:
    """`time(settings, sizes)` gives milliseconds or a kind of fault, and `right(settings)` the verdict."""

    wrong = "wrong_values"

    def __init__(self, source, cases, time=lambda values, sizes: 1.0, right=lambda values: True, dtype="float16"):
        self.cases, self.time, self.right, self.dtype = cases, time, right, dtype
        timed = tuple(TimedCase(Case(str(sizes), "cases", index), Call(())) for index, sizes in enumerate(cases))
        self.workload = Workload("kernel.py", source, Target("run", ()), "spec", timed)
        self.batches, self.verified = [], []

    def profile(self, sources, cases=None):
        self.batches.append(list(sources))
        chosen = self.cases if cases is None else [self.cases[case] for case in cases]
        return [tuple(self._profile(source, sizes) for sizes in chosen) for source in sources]

    def _profile(self, source, sizes):
        launches = launches_of(source, *sizes, dtype=self.dtype)
        outcome = self.time(settings(launches), sizes)
        if isinstance(outcome, str):
            return CaseProfile(str(sizes), fault=Fault(outcome, "as scripted"))
        return CaseProfile(str(sizes), Duration(outcome, "measured"), launches=launches)

    def verify(self, source, tier="quick"):
        self.verified.append(source)
        if self.right(settings(launches_of(source, *self.cases[-1]))):
            return Verdict("pass")
        return Verdict("fail", (Fault(self.wrong, "as scripted"),))
