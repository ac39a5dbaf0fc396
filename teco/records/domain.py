"""A candidate's domain: the calls that it claims to handle. It is checked only there, and its guard enforces that."""

from dataclasses import dataclass

from teco.records.calls import Call

DOMAIN_NAME = "DOMAIN"  # the module-level literal in which a candidate declares it


@dataclass(frozen=True)
class SizeRule:
    size: str  # a key of Call.sizes()
    multiple_of: int = 1
    min: int = 1
    max: int | None = None

    def admits(self, value: int) -> bool:
        return value % self.multiple_of == 0 and self.min <= value and (self.max is None or value <= self.max)


@dataclass(frozen=True)
class Domain:
    """Limits on a call's sizes, contiguity and alignment. The default admits every call."""

    sizes: tuple[SizeRule, ...] = ()
    contiguous: tuple[str, ...] = ()  # paths of tensor arguments
    aligned: tuple[str, ...] = ()

    def admits(self, call: Call) -> bool:
        sizes, tensors = call.sizes(), call.tensors()
        return (
            all(rule.size in sizes and rule.admits(sizes[rule.size]) for rule in self.sizes)
            and all(path in tensors and tensors[path].contiguous for path in self.contiguous)
            and all(path in tensors and tensors[path].aligned for path in self.aligned)
        )
