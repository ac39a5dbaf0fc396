"""Operators and modules stay the objects that they were, and run the variant."""

import dataclasses
import itertools

import pytest

from teco.dispatch.codegen.emit import emit_module
from teco.records.calls import Argument
from tests.dispatch.builders import A100, call, emit_winner, finalist, plan_for, tensor, workload

_libraries = (f"in_place_{number}" for number in itertools.count())  # the child keeps what is registered

# Each original doubles. With every 2 made a 3, it is a variant that triples.
OPERATORS = {
    "custom_op": """
@torch.library.custom_op("LIB::f", mutates_args=())
def f(x: torch.Tensor) -> torch.Tensor: return x * 2
@f.register_fake
def _(x): return torch.empty_like(x)
def backward(ctx, grad): return f(grad)
f.register_autograd(backward)
""",
    "triton_op": """
@torch.library.triton_op("LIB::f", mutates_args=())
def f(x: torch.Tensor) -> torch.Tensor:
    "Doubles."
    return helper(x)
f.register_autograd(lambda ctx, grad: grad * 2)
def helper(x): return x * 2
""",
    "custom_op as a call": """
def f(x: torch.Tensor) -> torch.Tensor:
    return x * 2
op = torch.library.custom_op("LIB::f", f, mutates_args=())
op.register_fake(lambda x: torch.empty_like(x))
def setup(ctx, inputs, output): ctx.scale = 2
op.register_autograd(lambda ctx, grad: grad * ctx.scale, setup_context=setup)
""",
    "a library, under a condition": """
library = torch.library.Library("LIB", "DEF")
library.define("f(Tensor x) -> Tensor")
if library:
    @torch.library.impl("LIB::f", "cpu")
    def f(x):
        return x * 2
    torch.library.register_fake("LIB::f", torch.empty_like)
    torch.library.register_autograd("LIB::f", lambda ctx, grad: grad * 2)
""",
    "a helper": """
library = torch.library.Library("LIB", "FRAGMENT")
def add(op_name, function):
    library.define(op_name + torch.library.infer_schema(function, mutates_args=[]))
    library.impl(op_name, function, "CPU")
    library._register_fake(op_name, torch.empty_like)
    torch.library.register_autograd("LIB::" + op_name, lambda ctx, grad: getattr(torch.ops.LIB, op_name)(grad))
def f(x: torch.Tensor) -> torch.Tensor:
    return x * 2
add(op_name="f", function=f)
""",
}
VALUES_AND_GRADIENTS = """
inputs = [t.requires_grad_() for t in (x, other)]
outputs = [function(t) for t in inputs]
result = [t.mean().item() for t in (*outputs, *torch.autograd.grad(outputs, inputs, inputs))]
"""
CALLS = [call(x=tensor(*shape, requires_grad=True)) for shape in ((1, 1), (3, 17), (5, 70))]


def emitted(source, variant, calls, name, signature, **target):
    work = workload(calls, source, name, signature)
    work = dataclasses.replace(work, target=dataclasses.replace(work.target, **target))
    return emit_module(work, plan_for(work, finalist("fast", [0.5] * len(calls), variant, calls)), **A100)


def versions(name, then="", scale="3"):
    library = next(_libraries)
    source = f"import torch{OPERATORS[name]}{then}"
    return library, source.replace("LIB", library), source.replace("2", scale).replace("LIB", library)


def patched(name, scale="3", calls=CALLS):
    library, source, variant = versions(name, scale=scale)
    return library, emitted(source, variant, calls, "f", "x", kind="operator", operator=f"{library}::f")


@pytest.mark.parametrize("name", OPERATORS)
def test_the_operator_is_registered_once_and_runs_the_variant(child, name):
    library, module = patched(name)
    script = f"""function = torch.ops.{library}.f{VALUES_AND_GRADIENTS}
result += [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("{library}::")]"""
    assert child.run(module, script) == [3, 2, 3, 2, f"{library}::f"]


@pytest.mark.parametrize("name", OPERATORS)
def test_the_operator_passes_opcheck(child, name):
    library, module = patched(name, scale="(1 + 1)")
    outcomes = child.run(
        module, f"result = torch.library.opcheck(torch.ops.{library}.f.default, (x.requires_grad_(),))"
    )
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_wrappers_variant_gets_an_operator_of_its_own(child, name):
    library, source, variant = versions(name, "def wrapper(x): return torch.ops.LIB.f(x)\n")
    script = f"function = m.wrapper{VALUES_AND_GRADIENTS}result.append(torch.ops.{library}.f(x).mean().item())"
    assert child.run(emit_winner(source, variant, CALLS, name="wrapper"), script) == [3, 2, 3, 2, 2]


def test_a_variants_backward_serves_only_calls_whose_gradients_were_checked(child):
    _, module = patched("custom_op as a call", calls=[call(x=tensor(3, 17))])
    assert child.run(module, f"function = m.op{VALUES_AND_GRADIENTS}")[2:] == [2, 2]


LAYER = """
import torch
from torch import nn
registry = []
def register(cls):
    registry.append(cls)
    return cls
class Inner(nn.Module):
    def forward(self, x): return x * INNER
class Base(nn.Module):
    def forward(self, x): return x * BASE
@register
class Layer(Base):
    SCALE = CONSTANT
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.inner = Inner()
        self.calls = 0
    @torch.no_grad()
    def forward(self, x):
        self.weight.add_(0)
        return BODY
    def helper(self, x): return x * METHOD
class Child(Layer):
    def helper(self, x): return x * 5
"""
BODIES = {
    "forward": "self.helper(x) * self.weight * FORWARD",
    "METHOD": "self.helper(x) * self.weight",
    "CONSTANT": "self.helper(x) * self.SCALE",
    "BASE": "super().forward(self.helper(x))",
    "INNER": "self.inner(self.helper(x))",
}


@pytest.mark.parametrize("part", BODIES)
def test_a_module_keeps_its_class_and_runs_the_variant(child, part):
    def version(scale):
        text = LAYER.replace("BODY", BODIES[part]).replace(part.upper(), str(scale))
        for name in BODIES:
            text = text.replace(name.upper(), "1")
        return text

    layer = {"self": Argument("self", "module", value="Layer"), "self.weight": tensor(17)}
    layer["self.inner"] = Argument("self.inner", "module", value="Inner")
    module = emitted(
        version(2), version(3), [call(**layer, x=tensor(3, 17))], "Layer.forward", "self, x", kind="module"
    )
    script = """
import pickle
layer = pickle.loads(pickle.dumps(m.Layer(17)))
result = [y.mean().item() for y in (layer(x), layer(other), m.Layer(17).double()(x), m.Child(17)(x))]
result += [list(layer.state_dict()), m.registry == [m.Layer], type(layer).__name__]
result += [torch.compile(layer, backend="eager", fullgraph=True)(x).mean().item()]
"""
    subclass, compiled = 5 if part == "METHOD" else 10, 3 if part == "forward" else 2
    assert child.run(module, script) == [3, 2, 2, subclass, ["weight"], True, "Layer", compiled]
    assert ("class _LayerFast" in module) == (part != "forward")
