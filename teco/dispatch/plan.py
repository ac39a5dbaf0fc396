"""The dispatch plan, and the records that it is built from."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from teco.dispatch.condition_code import ConditionWriter, in_words
from teco.dispatch.conditions import CallProperties, Condition, Question, Size, Structure, Within
from teco.records.calls import Call
from teco.records.domain import Domain
from teco.records.jobs.probe import Inputs
from teco.records.run.strategy import Config
from teco.records.timing import Duration

ORIGINAL = "original"  # the name under which the user's own code is chosen
NO_GAIN = "no gain is expected"

# How a call may differ from those that ran. Where the original refuses a call, so did the variant.
Freedom = Literal[
    "any dtype",
    "any layout",
    "unequal sizes",
    "gradients",
    # Of one argument. With "one kind" and "one rank", the original takes no other.
    "any kind",
    "one kind",
    "unread",  # it was None, and a tensor in its place is not read
    "int or float",
    "any value",
    "any rank",
    "one rank",
    "leading axes",
    # Of one size. One that "follows" cannot shrink on its own, so it is no size of its own.
    "larger",
    "smaller",
    "ragged",
    "follows",
]


@dataclass(frozen=True)
class Widening:
    """What trials on calls beyond the workload's have shown about a variant."""

    matched: tuple[Call, ...] = ()  # its values matched the original's
    launched: tuple[Call, ...] = ()  # far larger or smaller ones: it compiles, and its addresses are in bounds
    slower: tuple[Call, ...] = ()  # those among them on which it is estimated to lose
    free: frozenset[tuple[Freedom, str]] = frozenset()  # each with its argument or size, or with ""
    same_code: bool = False  # it differs from the original in numbers alone
    differing: tuple[Inputs, ...] = ()  # trials with another result than the original's, which its guard must keep out
    wrong_gradients: bool = False  # on some call, so those that matched on small ones prove nothing
    overflows_early: bool = False  # before the original does, so no size may go beyond those that ran

    def allows(self, freedom: Freedom, subject: str = "") -> bool:
        return (freedom, subject) in self.free


@dataclass(frozen=True)
class Finalist:
    """A verified and timed rewrite that the plan may use."""

    name: str
    source: str  # a whole module that defines the target under the original's name
    domain: Domain
    times: tuple[Duration | None, ...]  # per timed case; None where it faulted
    verified: tuple[Call, ...]  # the calls on which its values matched
    description: str = ""
    unlaunchable: tuple[Call, ...] = ()  # corners of an earlier guard, which the next one must keep out
    widening: Widening | None = None


@dataclass(frozen=True)
class BoundarySample:
    """Times on one call between two timed cases, by finalist's name or ORIGINAL; None where it faulted."""

    call: Call
    times: dict[str, Duration | None]


# probe(low, high, fraction, names) times `names` on a call `fraction` of the way, geometrically, from case low to high.
Probe = Callable[[int, int, float, Sequence[str]], BoundarySample | None]


@dataclass(frozen=True)
class CallStructure:
    """The part of a variant's guard for calls of one structure (argument kinds, ranks and lengths)."""

    structure: Structure  # once these hold, the others are safe to evaluate
    conditions: tuple[Condition, ...]
    device_of: str | None  # the tensor that says which GPU the call is on
    gains: tuple[Condition, ...] = ()  # elsewhere it is correct, but is expected to lose

    def admits(self, facts: CallProperties) -> bool:
        return all(condition.holds(facts) for condition in (*self.structure, *self.conditions, *self.gains))


@dataclass(frozen=True)
class Variant:
    """A finalist with its guard."""

    name: str
    source: str
    forms: tuple[CallStructure, ...]
    description: str = ""
    examples: tuple[Call, ...] = ()  # a few verified calls, for the standalone test
    config: Config | None = None  # by knob, if it differs from the original in numbers alone
    dispatched: bool = True  # or else it is in the plan's `edited` source
    row: str = ""  # what the plan's `table` returns for its calls, as a Python literal
    widening: Widening | None = None

    def admits(self, facts: CallProperties) -> bool:
        return any(form.admits(facts) for form in self.forms)


@dataclass(frozen=True)
class Leaf:
    name: str = ORIGINAL
    cases: tuple[int, ...] = ()  # the timed cases that end here and pass the guard
    speedup: float = 1.0  # their weighted geometric mean


@dataclass(frozen=True)
class Split:
    question: Question
    yes: "Leaf | Split"
    no: "Leaf | Split"
    low: int  # the nearest timed case that answers yes
    high: int  # and the nearest that answers no


@dataclass(frozen=True)
class Boundary:
    """Calls with `expression <= threshold` fall on the side of case `low`, the others on that of `high`."""

    size: Size  # the factors of the expression: keys of Call.sizes(), or "x.numel()"
    threshold: int
    low: int
    high: int

    @property
    def expression(self) -> str:
        return " * ".join(self.size)


@dataclass(frozen=True)
class Regime:
    name: str  # a finalist's, or ORIGINAL
    description: str  # "x.shape[1] > 2048 and x.dtype is float16"
    cases: tuple[int, ...]
    speedup: float


@dataclass(frozen=True)
class DispatchPlan:
    """A decision tree whose leaves name guarded variants. The default plan sends every call to the original."""

    tree: Leaf | Split = Leaf()
    variants: tuple[Variant, ...] = ()
    gate: Structure = ()  # unused: each guard's structure makes the tree's questions safe to ask
    notes: tuple[str, ...] = ()  # why a finalist is not used on a case where it was faster
    edited: str = ""  # the searched source, if it is changed in place: by a table, more autotune configs or a rewrite
    table: str = ""  # the function in it that returns the numbers. Its parameters are some of the target's
    default_row: str = ""  # what that returns for all other calls
    flattened: Mapping[str, int] = field(default_factory=dict)  # tensor -> the rank to which leading axes are merged

    def choose(self, call: Call) -> str:
        """What the emitted module runs for this call on the GPU that it was made for."""
        facts = self._facts(call)
        name = leaf_for(self.tree, facts).name
        return name if any(v.name == name and v.admits(facts) for v in self.variants) else ORIGINAL

    def why_not(self, call: Call) -> str:
        """Why a call keeps the original. Empty if it does not."""
        if self.choose(call) != ORIGINAL:
            return ""
        facts = self._facts(call)
        forms = [form for v in self.variants if v.name == leaf_for(self.tree, facts).name for form in v.forms]
        alike = [form for form in forms if all(condition.holds(facts) for condition in form.structure)]
        if not forms or any(not condition.holds(facts) for form in alike for condition in form.gains):
            return NO_GAIN
        form = (alike or forms)[0]
        unmet = next(condition for condition in (*form.structure, *form.conditions) if not condition.holds(facts))
        return f"it is verified only where {' '.join(ConditionWriter(flattened=self.flattened)(unmet).split())}"

    def dispatched(self) -> "DispatchPlan":
        """The part that needs a dispatcher."""
        return self.with_only([variant.name for variant in self.variants if variant.dispatched])

    def as_copies(self) -> "DispatchPlan":
        """The same choices, with nothing changed in place."""
        variants = tuple(replace(variant, dispatched=True, row="") for variant in self.variants)
        return replace(self, variants=variants, edited="", table="", default_row="")

    def with_only(self, names: Collection[str]) -> "DispatchPlan":
        """The same tree, in which the original stands in for the other variants."""

        def kept(node: Leaf | Split) -> Leaf | Split:
            if isinstance(node, Split):
                return replace(node, yes=kept(node.yes), no=kept(node.no))
            return node if node.name in names else Leaf(cases=node.cases)

        return replace(self, tree=kept(self.tree), variants=tuple(v for v in self.variants if v.name in names))

    def boundaries(self) -> tuple[Boundary, ...]:
        return tuple(
            Boundary(split.question.size, split.question.max, split.low, split.high)
            for split in splits(self.tree)
            if isinstance(split.question, Within) and split.question.max is not None
        )

    def regimes(self) -> tuple[Regime, ...]:
        return tuple(
            Regime(leaf.name, in_words(answers), leaf.cases, leaf.speedup) for leaf, answers in leaves(self.tree)
        )

    def _facts(self, call: Call) -> CallProperties:
        arguments = []
        for argument in call.arguments:
            meta, rank = argument.tensor, self.flattened.get(argument.path, 0)
            if meta and rank and (extra := len(meta.shape) - rank) > 0:
                shape = (math.prod(meta.shape[: extra + 1]), *meta.shape[extra + 1 :])
                argument = replace(argument, tensor=replace(meta, shape=shape, strides=meta.strides[extra:]))
            arguments.append(argument)
        return CallProperties(Call(tuple(arguments)))


def leaf_for(node: Leaf | Split, facts: CallProperties) -> Leaf:
    while isinstance(node, Split):
        node = node.yes if node.question.holds(facts) else node.no
    return node


def splits(node: Leaf | Split) -> Iterator[Split]:
    if isinstance(node, Split):
        yield node
        yield from splits(node.yes)
        yield from splits(node.no)


def leaves(
    node: Leaf | Split, answers: tuple[tuple[Question, bool], ...] = ()
) -> Iterator[tuple[Leaf, tuple[tuple[Question, bool], ...]]]:
    """Each leaf, with the answers that lead to it."""
    if isinstance(node, Leaf):
        yield node, answers
    else:
        yield from leaves(node.yes, (*answers, (node.question, True)))
        yield from leaves(node.no, (*answers, (node.question, False)))
