import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from teco.dispatch.conditions import CallProperties, Size, Within
from teco.dispatch.decision_tree import round_between
from teco.dispatch.plan import ORIGINAL, BoundarySample, Leaf, Probe, Split, leaf_for
from teco.records.domain import Domain

PROBES_PER_BOUNDARY = 3


@dataclass
class BoundaryProber:
    """A bisection search for the size at which one variant overtakes another. It keeps the times that it took."""

    probe: Probe
    cases: Sequence[CallProperties]
    domains: Mapping[str, Domain]
    margin: float
    samples: list[BoundarySample] = field(default_factory=list)

    def place(self, node: Leaf | Split) -> Leaf | Split:
        if isinstance(node, Leaf):
            return node
        node = replace(node, yes=self.place(node.yes), no=self.place(node.no))
        return self._bisect(node, node.question.size) if isinstance(node.question, Within) else node

    def _bisect(self, split: Split, size: Size) -> Split:
        ends = self.cases[split.low], self.cases[split.high]
        below, above = leaf_for(split.yes, ends[0]).name, leaf_for(split.no, ends[1]).name
        if below == above:
            return split
        names = list(dict.fromkeys([below, above, ORIGINAL]))
        low, high = (end.size(size) or 0 for end in ends)
        start, stop = 0.0, 1.0
        for _ in range(PROBES_PER_BOUNDARY):
            fraction = (start + stop) / 2
            sample = self.probe(split.low, split.high, fraction, names) if high - low > 1 else None
            if sample is None or sample.times.get(ORIGINAL) is None:
                break
            self.samples.append(sample)
            value = CallProperties(sample.call).size(size)
            if value is None or not low < value < high:
                break
            cost_below, cost_above = self._cost(below, sample), self._cost(above, sample)
            if min(cost_below, cost_above) > self.margin:
                # Both are slower than the original in the middle, so that range runs the original.
                upper = replace(split, question=Within(size, max=round_between(value, high)), yes=Leaf())
                return replace(split, question=Within(size, max=round_between(low, value)), no=upper)
            if cost_below <= cost_above:
                low, start = value, fraction
            else:
                high, stop = value, fraction
        return replace(split, question=Within(size, max=round_between(low, high)))

    def _cost(self, name: str, sample: BoundarySample) -> float:
        """Time relative to the original's, which is also what runs outside a variant's domain."""
        if name == ORIGINAL or not self.domains[name].admits(sample.call):
            return 1.0
        time, original = sample.times.get(name), sample.times[ORIGINAL]
        return time / original if time and original else math.inf
