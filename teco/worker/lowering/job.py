"""Traces the target into graphs of torch's operators, and has Inductor generate their code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from teco.records.errors import InputError
from teco.records.jobs.lowering import LoweredGraph, Lowering
from teco.records.jobs.probe import Inputs
from teco.records.jobs.protocol import LoweringJob
from teco.worker.device import Device
from teco.worker.inputs.arguments import describe_call, named_values
from teco.worker.inputs.builder import InputBuilder
from teco.worker.inputs.targets import load_target
from teco.worker.lowering.decompositions import decompositions, keep_gradients_on_meta, replace_max_pools
from teco.worker.lowering.inductor import generated_code, name_convolution_lengths, prepare_inductor
from teco.worker.lowering.symbolic_call import SymbolicCall

_Traced = Callable[..., Sequence[Any]]
_ONLY = {"True": "{0}", "False": "not {0}", "inf": "{0} > 1e308", "-inf": "{0} < -1e308", "nan": "{0} != {0}"}
_CUDA, _META = torch.device("cuda", 0), torch.device("meta")


def lower(job: LoweringJob, device: Device) -> Lowering:
    builder = InputBuilder(job.subject.inputs, device)
    with device.running(contents=False):
        loaded = load_target(job.subject.code, job.subject.target)
        arguments = builder.build(Inputs(job.case), loaded)
    values = named_values(loaded.function, arguments)
    prepare_inductor()
    replace_max_pools()
    keep_gradients_on_meta()
    call = SymbolicCall(loaded.function, arguments, job.varying)
    name_convolution_lengths(call.as_one_symbol)
    tracer = _Tracer(call)
    graph = tracer.graph(tracer.forward())
    result, outputs = tracer.result, tracer.outputs
    differentiable = tuple(at for at, output in enumerate(outputs) if output.requires_grad)
    with call.mode:
        gradients = [outputs[at].new_empty(outputs[at].shape) for at in differentiable]
    backward = tracer.backward_graph(differentiable, gradients) if differentiable else None
    lowered = tracer.lowered(graph), backward and tracer.lowered(backward, gradients)
    tests = call.assumptions()
    usual = tracer.code_with({})  # again, as lowering may have fixed some sizes
    used = [path for path in describe_call(values).options() if tracer.code_with({path: _Unusable()}) != usual]
    tests += [_ONLY.get(repr(values[path]), "{0} == {1!r}").format(path, values[path]) for path in used]
    return Lowering(lowered[0], tuple(call.tensors), result, tuple(tests), lowered[1], differentiable)


class _Unusable:
    """Shows whether the code uses an option. Another value would not: it may be on the same side of an `if`."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError("the option is used")

    __bool__ = __eq__ = __getattribute__ = _refuse  # isinstance() reads an attribute


class _OnMeta(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            return _META if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if function is torch.Tensor.cuda:
            return args[0]
        return function(*map(moved, args), **{name: moved(value) for name, value in (kwargs or {}).items()})


class _Tracer:
    def __init__(self, call: SymbolicCall) -> None:
        self._call = call
        self._inputs = [*call.integers.values(), *call.tensors.values()]
        self.result, self.outputs = "", list[torch.Tensor]()  # of the last trace

    def forward(self, options: Mapping[str, Any] | None = None) -> _Traced:
        def traced(*inputs: Any) -> Sequence[Any]:
            self.outputs = []
            paths = dict(zip(map(id, inputs[len(self._call.integers) :]), self._call.tensors, strict=True))
            self.result = _in_code(self._call.call(inputs, options or {}), self.outputs, paths)
            return self.outputs

        return traced

    def backward_graph(self, differentiable: Sequence[int], gradients: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
        """It computes again what it needs of the forward pass, so only the arguments have to be saved.

        Autograd would start CUDA even for fake tensors, so this is traced on the meta device.
        """

        def traced(*given: Any) -> Sequence[Any]:
            inputs, first = given[: len(self._inputs)], len(self._call.integers)
            # A buffer that the forward pass updates must not be updated twice.
            tensors = [tensor if tensor.requires_grad else tensor.clone() for tensor in inputs[first:]]
            with _OnMeta():
                outputs = self.forward()(*inputs[:first], *tensors)
            leaves = [tensor for tensor in tensors if tensor.requires_grad]
            wanted = [outputs[at] for at in differentiable]
            found = iter(torch.autograd.grad(wanted, leaves, given[len(inputs) :], allow_unused=True))
            return [next(found) if tensor.requires_grad else None for tensor in tensors]

        with self._call.mode:
            given = [*self._call.tensors.values(), *gradients]
            on_meta = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=_META, requires_grad=t.requires_grad)
                for t in given
            ]
        module = self._traced(traced, {}, [*self._call.integers.values(), *on_meta])
        for node in (node for node in module.graph.nodes if node.kwargs.get("device") == _META):
            node.update_kwarg("device", _CUDA)
        module.recompile()
        return module

    def graph(self, function: _Traced) -> torch.fx.GraphModule:
        return self._traced(function, decompositions(), self._inputs)

    def _traced(self, function: _Traced, table: Mapping[Any, Any], inputs: Sequence[Any]) -> torch.fx.GraphModule:
        with self._call.mode, enable_python_dispatcher(), sdpa_kernel(SDPBackend.MATH):
            return _without_constants(make_fx(function, table)(*inputs))

    def code_with(self, options: Mapping[str, Any]) -> str | None:
        try:
            graph = self.graph(self.forward(options))
        except Exception:  # the user's code, with an option that it does not take
            return None
        graph.graph.eliminate_dead_code()
        return str(graph.graph)

    def lowered(self, graph: torch.fx.GraphModule, gradients: Sequence[torch.Tensor] = ()) -> LoweredGraph:
        """Inductor takes no operator that works in place, and each symbol as an input."""
        symbols, integers = self._call.free_symbols(), list(self._call.integers.values())

        def functional(*given: Any) -> Any:
            return torch.func.functionalize(lambda *tensors: graph(*integers, *tensors))(*given[len(symbols) :])

        with self._call.mode, enable_python_dispatcher(), torch.no_grad():
            tensors = [tensor.detach() for tensor in (*self._call.tensors.values(), *gradients)]
            module = make_fx(functional, decompositions())(*symbols.values(), *tensors)
        module.graph.eliminate_dead_code()
        return LoweredGraph(generated_code(module, [*symbols.values(), *tensors], self._call.mode), tuple(symbols))


def _without_constants(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A constant such as `torch.tensor(0.5)` becomes a fill. Any other tensor would have to be kept with the code."""
    for node in [node for node in module.graph.nodes if node.op == "get_attr"]:
        tensor = getattr(module, node.target)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            is_literal = all("lift_fresh" in str(user.target) for user in node.users) and tensor.numel() == 1
            if not is_literal:
                raise InputError("it reads a tensor that is no argument, parameter or buffer; pass it as one of those")
            value = tensor.item()
        node.op, node.target = "call_function", torch.ops.aten.full.default
        node.args, node.kwargs = (list(tensor.shape), value), dict(dtype=tensor.dtype, device=_CUDA)
    module.recompile()
    return module


def _in_code(result: Any, outputs: list[torch.Tensor], paths: Mapping[int, str]) -> str:
    """With a placeholder for each tensor, which is added to `outputs`. An argument, known by its id, stays itself."""
    if id(result) in paths:
        return paths[id(result)]
    if isinstance(result, torch.Tensor):
        outputs.append(result)
        return f"{{{len(outputs) - 1}}}"
    if isinstance(result, tuple | list) and (type(result) is list or type(result) is tuple):
        items = ", ".join(_in_code(item, outputs, paths) for item in result)
        return f"[{items}]" if isinstance(result, list) else f"({items}{',' * (len(result) == 1)})"
    if type(result) is dict and all(isinstance(key, str) and key.isidentifier() for key in result):
        return f"dict({', '.join(f'{key}={_in_code(item, outputs, paths)}' for key, item in result.items())})"
    if type(result).__module__ == "torch.return_types":
        return f"torch.return_types.{type(result).__name__}({_in_code(tuple(result), outputs, paths)})"
    if hasattr(result, "_fields"):
        return f"{type(result).__name__}{_in_code(tuple(result), outputs, paths)}"
    if result is None or type(result) in (bool, int, float):
        return repr(result)
    raise InputError(f"it returns a {type(result).__name__}, and only tensors and containers of them can be lowered")
