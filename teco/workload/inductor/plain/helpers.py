"""What the plain code calls in place of Inductor's runtime. Triton's interpreter can run these, unlike libdevice."""

from importlib import resources

from teco.source.outline import Outline
from teco.source.renaming import Namespace, rename_globals

_IN_TL = {"exp", "exp2", "log", "log2", "sqrt", "sqrt_rn", "rsqrt", "erf", "sin", "cos", "floor", "ceil", "abs", "fma"}
_RENAMED = {"max2": "max_over", "min2": "min_over", "any": "any_over"}
RUNTIME_MODULES = ("triton_helpers", "libdevice", "tl_math")


class HelperLibrary:
    """Hands out the helpers under names that are free in one module, and remembers which were used."""

    def __init__(self, namespace: Namespace) -> None:
        self._outline = Outline((resources.files(__package__) / "helpers.py.txt").read_text(encoding="utf-8"))
        self._names = {name: namespace.fresh(f"_{name}") for name in self._outline.definitions()}
        self._used: set[str] = set()

    def name_of(self, name: str) -> str:
        self._used.add(name)
        return self._names[name]

    def in_place_of(self, module: str, name: str) -> str:
        """For a function of one of the RUNTIME_MODULES. One that has no plain form stays as it is."""
        if name in _IN_TL and module != "triton_helpers":
            return f"tl.{name}"
        own = _RENAMED.get(name, name)
        return self.name_of(own) if own in self._names else f"{module}.{name}"

    def source(self) -> str:
        return rename_globals(self._outline.needed_for(self._used), self._names, {})
