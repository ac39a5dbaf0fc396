import pytest

from teco.records.domain import Domain, SizeRule
from teco.records.errors import InputError
from teco.source.files import MAX_SOURCE_BYTES, read_source
from teco.source.outline import Outline
from teco.workload.discovery import read_kernel_file
from teco.workload.domain import read_domain
from tests.small_kernel import KERNEL, SPEC

TEXT = "# größer\nx = 1\n"


@pytest.mark.parametrize(
    "saved",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode(), TEXT.encode("utf-16"), TEXT.strip().encode()],
)
def test_files_are_read_as_people_save_them(saved, tmp_path):
    (tmp_path / "a b.PY").write_bytes(saved)
    assert read_source(tmp_path / "a b.PY") == TEXT


def test_a_declared_coding_is_honoured_and_restated(tmp_path):
    (tmp_path / "k.py").write_bytes(f"# coding: latin-1\n{TEXT}".encode("latin-1"))
    assert read_source(tmp_path / "k.py") == f"# coding: utf-8\n{TEXT}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x = 1\ndef f(:\n", "line 2: syntax error"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        (b"#" * (MAX_SOURCE_BYTES + 1), "larger than the limit"),
        (b"x = 1\0", "null bytes"),
        (b"", "no function that launches a Triton kernel"),
        ((KERNEL + SPEC.replace("cases", "shapes")).encode(), "lacks `cases`"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "k.py").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_kernel_file(tmp_path / "k.py")


def test_the_library_loses_the_script_and_keeps_its_line_numbers():
    kept = [
        "TABLE = torch.arange(4, device='cuda')",
        "def lookup(x): return scale(TABLE[x])",
        "def make(n):\n    def run(x): return scale(x) * n\n    return run",
        "doubled = make(2)",
        "alias = scale",
    ]
    cut = ["torch.manual_seed(0)", "x = torch.randn(8, device='cuda')", "out = doubled(x)", "print(out)"]
    source = KERNEL + "\n".join([*kept[:2], *cut[:2], *kept[2:], *cut[2:], ""])
    outline = Outline(source)
    assert [line for line in outline.script().split("\n") if line] == cut
    assert all(statement in outline.library() for statement in kept)
    assert outline.library().count("\n") == source.count("\n")
    assert {"scale", "lookup", "alias"} <= set(outline.entries())


def test_the_part_that_builds_inputs_holds_neither_the_original_nor_the_reference():
    source = KERNEL + SPEC + "WIDTH = 8\ncases.append(dict(size=WIDTH))\ndef reference(x): return x * 3\n"
    part = Outline(source).needed_for({"cases", "inputs"})
    assert "WIDTH = 8" in part
    assert "cases.append" in part
    assert "scale" not in part
    assert "reference" not in part


def test_the_last_declared_domain_is_read():
    rules = {"x.shape[1]": {"multiple_of": 16, "min": 32, "max": 4096}, "x": {"contiguous": True}}
    source = f"{KERNEL}DOMAIN = {{'y': {{'aligned': True}}}}\nDOMAIN = {rules}\n"
    assert read_domain(source) == Domain((SizeRule("x.shape[1]", 16, 32, 4096),), contiguous=("x",))


def test_tensors_named_like_a_specs_parts_do_not_make_a_script_a_spec(tmp_path):
    script = "inputs = torch.randn(8).cuda()\ntarget = torch.ones(8).cuda()\nprint(scale(inputs) - target)\n"
    (tmp_path / "k.py").write_text(KERNEL + script)
    file = read_kernel_file(tmp_path / "k.py")
    assert (file.spec, file.outline.script().strip()) == (None, script.strip())


@pytest.mark.parametrize("line", ["WIDTH = 4; print(scale(WIDTH))", "print(scale(\n    WIDTH)); WIDTH = 4  # é"])
def test_statements_that_share_a_line_go_their_own_ways(line):
    source = f"{KERNEL}{line}\ndef wide(): return WIDTH\n"
    outline = Outline(source)
    assert outline.script().strip() == "print(scale(WIDTH))"
    assert outline.library().endswith("\nWIDTH = 4\ndef wide(): return WIDTH\n")
    assert outline.library().count("\n") == source.count("\n")


def test_registrations_are_part_of_the_library():
    source = """
@triton.jit
def kernel(x): ...
def body(x): kernel[(1,)](x)
if platform.is_cuda():
    add_op("scale", body, "cuda")
op = torch.library.custom_op("demo::other", body, mutates_args=(), device_types="cuda")
op.register_autograd(backward)
def wrapper(x): return torch.ops.demo.scale(x)
"""
    assert Outline(source + "wrapper(x)").library() == source
    assert "wrapper" in Outline(source).entries()


def test_a_hollow_class_keeps_what_its_constructor_calls():
    source = """
@triton.jit
def kernel(x): ...
class Inner:
    def forward(self, x): kernel[(1,)](x)
class Outer:
    def __init__(self): self.inner = self.build()
    def build(self): return Inner()
"""
    names = {}
    exec(Outline(source).with_hollow_methods().needed_for(["Outer"]), names)
    assert "kernel" not in names
    with pytest.raises(RuntimeError, match=r"may not call Inner\.forward"):
        names["Outer"]().inner.forward(1)
