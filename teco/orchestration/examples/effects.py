"""What a change did to a call's launches, and whether that bears out the family that its author named."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from teco.records.profile import CaseProfile
from teco.tools.diagnosis.facts import amount

_NOTABLE = 1.2  # a smaller ratio is no effect


def _count(number: float) -> str:
    return f"{number:,.0f}"


@dataclass(frozen=True)
class _Quantity:
    name: str
    of: Callable[[CaseProfile], float]
    lowered_by: tuple[str, ...] = ()  # the families that must show so
    raised_by: tuple[str, ...] = ()
    in_words: Callable[[float], str] = _count


def _total(field: str) -> Callable[[CaseProfile], float]:
    return lambda profile: sum(getattr(launch.work, field) for launch in profile.launches)


# The most telling come first, since the first that has moved names a change whose own name does not fit.
_QUANTITIES = (
    _Quantity("flops on tensor cores", _total("tensor_flops"), ("skip_work",), ("tensor_cores",), lambda n: f"{n:.3g}"),
    _Quantity("flops of dots on the FMA units", _total("fma_dot_flops"), ("skip_work",), in_words=lambda n: f"{n:.3g}"),
    _Quantity("atomic operations", _total("atomic_sectors"), ("fewer_atomics",)),
    _Quantity("torch's traffic", lambda call: call.torch_bytes, ("remove_host_work", "fusion"), in_words=amount),
    _Quantity("kernels", lambda call: len(call.launches) + len(call.torch_ops), ("fusion", "remove_host_work")),
    _Quantity(
        "programs",
        lambda call: max((launch.work.programs for launch in call.launches), default=0),
        ("rows_per_program", "persistent"),
        ("finer_grid", "split_reduction"),
    ),
    _Quantity("bytes moved", _total("bytes_moved"), ("single_pass", "skip_work", "fusion"), in_words=amount),
    _Quantity("spilled bytes a thread", lambda call: sum(launch.resources.spill_bytes for launch in call.launches)),
    _Quantity("trips", lambda call: sum(phase.trips for each in call.launches for phase in each.work.phases[1:]),
              ("finer_grid", "split_reduction", "skip_work", "single_pass")),
)  # fmt: skip
_CHECKED_FAMILIES = {family for each in _QUANTITIES for family in (*each.lowered_by, *each.raised_by)}


def effects(before: CaseProfile, after: CaseProfile) -> tuple[str, ...]:
    return tuple(
        f"{each.name} from {each.in_words(each.of(before))} to {each.in_words(each.of(after))}"
        for each in _QUANTITIES
        if _direction(each, before, after)
    )


def family_shown(claimed: str, pairs: Sequence[tuple[CaseProfile, CaseProfile]]) -> str:
    """The claimed family, unless it would have shown in some pair of launches, and shows in none."""
    shown = [
        family
        for each in _QUANTITIES
        for pair in pairs
        for family in {-1: each.lowered_by, 0: (), 1: each.raised_by}[_direction(each, *pair)]
    ]
    return claimed if not pairs or claimed in shown or claimed not in _CHECKED_FAMILIES else next(iter(shown), "other")


def _direction(quantity: _Quantity, before: CaseProfile, after: CaseProfile) -> int:
    old, new = quantity.of(before), quantity.of(after)
    return (new > old * _NOTABLE) - (old > new * _NOTABLE)
