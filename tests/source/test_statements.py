import pytest

from teco.source.definitions import Definitions
from teco.source.editing import Excerpt
from teco.source.outline import Outline
from teco.source.statements import read_statements
from tests.small_kernel import KERNEL


@pytest.mark.parametrize(
    ("code", "binds", "on_import", "later"),
    [
        ("N *= 2", "N", "N", ""),
        ("if big:\n    N += M", "N", "big M N", ""),
        ("del N", "N", "N", ""),
        ("BM, *rest = sizes", "BM rest", "sizes", ""),
        ("import a.b, c as d", "a d", "", ""),
        ("from a import *", "", "", ""),
        ("class Tile:\n    N = N", "Tile", "N", ""),
        ("@jit\ndef f(x=N):\n    y = 0\n    y += M", "f", "jit N", "M"),
        ("def f():\n    global N\n    N *= 2", "f", "", "N"),
        ("grid = lambda meta: meta[N]", "grid", "", "N"),
    ],
)
def test_what_a_statement_binds_and_reads(code, binds, on_import, later):
    [statement] = read_statements(code)
    assert statement.binds == set(binds.split())
    assert statement.uses_on_import == set(on_import.split())
    assert statement.uses == {*on_import.split(), *later.split()}


def test_a_comprehensions_variable_is_not_bound():
    assert read_statements("sizes = [n for n in range(4) if (last := n)]")[0].binds == {"sizes", "last"}


def test_an_update_of_a_scripts_result_is_part_of_the_script():
    outline = Outline(f"{KERNEL}\nresult = scale(1)\nresult *= 2\n")
    assert outline.script().split() == ["result", "=", "scale(1)", "result", "*=", "2"]
    assert "result" not in outline.library()


def test_an_update_brings_the_first_value_along():
    source = "N = 64\nN *= 2\ndef f(): return N\ncases = [N]\n"
    assert Excerpt.of(source, ["f"]).text == "N = 64\nN *= 2\ndef f(): return N\n"
    assert [item.code for item in Definitions(source, "k.py").defining(["N"])] == ["N = 64", "N *= 2"]
