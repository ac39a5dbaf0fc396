"""Runs correctness probes: makes each probe's call, and reports its effects and behaviour. The parent judges."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from teco.records.calls import Call
from teco.records.errors import InputError
from teco.records.jobs.probe import CallHistory, Observation, Plant, Probe
from teco.records.jobs.protocol import ObserveJob
from teco.records.kernel import Hazard
from teco.records.workload import Target
from teco.worker.device import Device
from teco.worker.faults import fault_from, is_sticky
from teco.worker.inputs.arguments import Arguments, describe_call, named_values, signature_of, storage_key, tensors_in
from teco.worker.inputs.builder import InputBuilder, cotangents_for, float_tensors, with_option, with_other_option
from teco.worker.inputs.planting import unevenly, unread_elements
from teco.worker.inputs.targets import load_target
from teco.worker.tracing import launches, trace
from teco.worker.tracing.behaviour import ProcessState, as_torch_original, counting_threads, summarise
from teco.worker.tracing.effects import EffectLog, Snapshot, differentiable
from teco.worker.tracing.findings import Findings
from teco.worker.tracing.operators import InFloat64, OperatorWatch, unwatched

# As many calls as a benchmark makes on a real GPU. Each costs far more on the virtual one.
_MANY_CALLS = {"measured": 2000, "estimated": 120}


def observe(job: ObserveJob, device: Device, directory: Path) -> Iterator[Observation]:
    builder = InputBuilder(job.subject.inputs, device)
    process_state = ProcessState()
    for number, probe in enumerate(job.probes):
        run = _ProbeRun(job, probe, device, builder, process_state)
        try:
            yield run.observe(directory / str(number))
        except (Exception, SystemExit) as error:
            fault = fault_from(error)
            yield Observation(call=run.call, fault=fault)
            # A kernel that hangs would use up the limit again on every probe.
            if is_sticky(error) or fault.kind == "timeout":
                return


@dataclasses.dataclass
class _ProbeRun:
    """One probe: loads the file afresh, builds the inputs, makes the call and records what it did."""

    job: ObserveJob
    probe: Probe
    device: Device
    builder: InputBuilder
    process_state: ProcessState
    call: Call | None = None

    def observe(self, prefix: Path) -> Observation:
        probe, subject = self.probe, self.job.subject
        # The virtual GPU checks every address, so only a real one needs guard bands.
        watch = OperatorWatch(probe.poison, guard_bands=subject.device.real, in_torch=subject.in_torch)
        deadline = time.monotonic() + self.job.probe_seconds
        with (
            self.device.running(contents=not probe.dry, masked_fill=probe.masked_fill, deadline=deadline),
            self.device.values_unneeded() if self.job.only_compiles else contextlib.nullcontext(),
            launches.forced_autotuning(probe.config, trial_runs=probe.autotuning),
            contextlib.nullcontext() if probe.autotuning else launches.as_if_tuned_before(),
            counting_threads() as threads,
            watch,
        ):
            self._loaded = load_target(subject.code, subject.target)
            self._function = self._loaded.function
            _require_signature(self._function, subject.target)
            arguments = self.builder.build(probe.inputs, self._loaded)
            self.call = describe_call(named_values(self._function, arguments))
            if not probe.launch:
                return Observation(self.call)
            if probe.reference:
                return self._observe_reference(arguments, prefix)
            if probe.history:
                self._make_history(probe.history, arguments)
            recorded = trace.Trace(findings=Findings(probe.covers_guards, probe.nudge, probe.finds_unread))
            with unwatched():
                tensors = self._tensors(arguments) if probe.covers_guards or probe.finds_unread else {}
                addresses = {path: tensor.untyped_storage().data_ptr() for path, tensor in tensors.items()}
                sizes = self.call.sizes().values()
                uneven = [(storage_key(t), plant) for path, t in tensors.items() for plant in unevenly(path, t, sizes)]
            with contextlib.nullcontext() if subject.device.real else launches.following_lines(self._loaded.module):
                log = self._call(self._function, arguments, recorded, prefix)
            deferred = ["starts a thread"] if threads else []
            if probe.history and probe.history.kind == "earlier_call" and self._leaves_work_behind():
                deferred.append("returns with work on a stream that nothing waits for")
            tampered = self.process_state.changes()  # before `unwatched`, which itself turns gradients off
            with unwatched():
                behaviour = summarise(recorded, log.outputs, deferred=deferred, tampered=tampered)
                unread = tuple(_unread(recorded, tensors, addresses))
            if subject.in_torch:
                behaviour = as_torch_original(behaviour, recorded.torch_ops)
            if subject.target.kind != "operator":  # torch.compile can follow a plain function into any launch
                behaviour = dataclasses.replace(behaviour, untraceable=False)
        overruns = [Hazard("out_of_bounds", f"a kernel wrote past the end of {name}") for name in watch.overruns()]
        return Observation(
            self.call,
            None,
            tuple(log.effects),
            (*recorded.hazards, *overruns),
            behaviour,
            guards=recorded.findings.guards(addresses, sizes),
            unread=unread,
            uneven=tuple(plant for key, plant in uneven if key in recorded.read - recorded.written),
        )

    def _observe_reference(self, arguments: Arguments, prefix: Path) -> Observation:
        wide = {
            id(tensor): tensor.detach().to(torch.float64, copy=True).requires_grad_(tensor.requires_grad)
            for tensor in float_tensors(self._function, arguments).values()
        }
        reference = self.builder.spec.get("reference") if self.job.subject.inputs.has_reference else None
        with self.device.as_default() if reference else InFloat64():
            log = self._call(reference or self._function, arguments.replace(wide), None, prefix)
        return Observation(self.call, effects=tuple(log.effects))

    def _call(self, function: Any, arguments: Arguments, recorded: trace.Trace | None, prefix: Path) -> EffectLog:
        values, history = named_values(self._function, arguments), self.probe.history
        tensors = tensors_in(values)
        before, log = Snapshot(tensors), EffectLog(prefix, tensors)
        torch.manual_seed(self.probe.inputs.seed)  # for targets that draw their own random numbers
        with trace.recording(recorded):
            result = arguments.call(function)
        if history and history.kind == "later_call":
            self._other_call(self.builder.build(history.inputs, self._loaded))
        self.device.synchronize()
        log.add_result(result)  # now, as the backward pass may overwrite it
        outputs = dict(differentiable(result))
        leaves = {path: tensor for path, tensor in tensors.items() if tensor.requires_grad}
        if outputs and leaves:
            cotangents = cotangents_for([*outputs.values()], self.probe.inputs)
            given = Snapshot({f"of {name}": tensor for name, tensor in zip(outputs, cotangents, strict=True)})
            with trace.recording(recorded):
                gradients = torch.autograd.grad([*outputs.values()], [*leaves.values()], cotangents, allow_unused=True)
            if history and history.kind == "later_call":
                self._other_call(self.builder.build(history.inputs, self._loaded))
            self.device.synchronize()
            for path, gradient in zip(leaves, gradients, strict=True):
                log.add_gradient(path, gradient)
            log.add_mutations(given, "cotangent")
        after = named_values(self._function, arguments)
        log.add_mutations(before, "argument", tensors_in(after))
        log.add_attributes(values, after)
        return log

    def _make_history(self, history: CallHistory, arguments: Arguments) -> None:
        if history.kind == "later_call":
            return
        other = self.builder.build(history.inputs, self._loaded)
        if history.kind == "earlier_call":
            self._other_call(other)
        elif history.kind == "many_calls":
            with self.device.values_unneeded():
                for _ in range(_MANY_CALLS[self.device.timing]):
                    other.call(self._function)
            self._other_call(other)
        else:
            tensors, floats = self._tensors(arguments), float_tensors(self._function, arguments)
            wanted = Snapshot(tensors)
            Snapshot(self._tensors(other)).restore({p: t for p, t in floats.items() if history.only in ("", p)})
            if option := history.inputs.option:
                value = named_values(self._function, arguments)[option]
                self._other_call(with_other_option(self._function, arguments, option))
                with_option(self._function, arguments, option, value)
            else:
                self._other_call(arguments)
            wanted.restore(tensors)
            now = named_values(self._function, arguments)
            for path, tensor in tensors.items():
                owner, _, name = path.rpartition(".")
                if now.get(path) is not tensor and isinstance(now.get(owner), torch.nn.Module):
                    setattr(now[owner], name, tensor)  # the call put a new tensor in a buffer's place

    def _other_call(self, arguments: Arguments) -> None:
        outputs = [tensor for _, tensor in differentiable(arguments.call(self._function))]
        leaves = [tensor for tensor in self._tensors(arguments).values() if tensor.requires_grad]
        if outputs and leaves:
            torch.autograd.grad(outputs, leaves, [torch.randn_like(out) for out in outputs], allow_unused=True)

    def _leaves_work_behind(self) -> bool:
        arguments = self.builder.build(self.probe.inputs, self._loaded)
        with self.device.values_unneeded():
            return self.device.leaves_work_behind(lambda: self._other_call(arguments))

    def _tensors(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        return tensors_in(named_values(self._function, arguments))


def _unread(
    recorded: trace.Trace, tensors: Mapping[str, torch.Tensor], addresses: Mapping[str, int]
) -> Iterator[Plant]:
    """Of the arguments that kernels read in part. What a torch operator reads of one is not known."""
    for path, tensor in tensors.items():
        read = None if storage_key(tensor) in recorded.read_by_torch else recorded.findings.reads.get(addresses[path])
        if read is not None and (elements := unread_elements(tensor, read)):
            yield Plant((path,), "unread", unread=elements)


def _require_signature(function: Any, target: Target) -> None:
    wanted = [parameter.name for parameter in target.parameters]
    if list(signature_of(function).parameters)[: len(wanted)] != wanted:
        raise InputError(f"`{target.name}` must keep its parameters ({', '.join(wanted)})")
