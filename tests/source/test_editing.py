import ast

import pytest

from teco.source.editing import EditError, Excerpt, replace_definitions, replace_text
from tests.agents.fixtures import FASTER, KERNEL, SOURCE, SPEC


def test_replace_text_changes_only_the_named_place():
    assert replace_text(KERNEL, "zeros_like", "empty_like") == FASTER


def test_replace_text_takes_backslashes_literally():
    assert replace_text("a = 1\n", "1", r"'\1\n'") == "a = '\\1\\n'\n"


def test_replace_text_forgives_blank_lines_trailing_spaces_and_crlf():
    assert replace_text("a = 1  \n\n\nb = 2\nc = 3\n", "a = 1\r\nb = 2\r\n", "d = 4\r\n") == "d = 4\nc = 3\n"


@pytest.mark.parametrize(
    ("old", "complaint"),
    [
        ("mask=at < n", "2 places"),
        ("y = torch.zeros_like(y)", "but has `y = torch.zeros_like"),
        ("return y\ndef double(x):", "order of the lines"),
        (" \n", "empty"),
    ],
)
def test_replace_text_says_why_it_cannot(old, complaint):
    with pytest.raises(EditError, match=complaint):
        replace_text(KERNEL, old, "")


def test_a_definition_replaces_its_namesake_with_its_decorators():
    source = "import a\n\n\n# Kept.\n@a.old\ndef f():\n    return 'é'\n\n\nx = 1  # also kept\n# The end.\n"
    assert replace_definitions(source, "@a.new\ndef f():\n    pass") == source.replace(
        "@a.old\ndef f():\n    return 'é'", "@a.new\ndef f():\n    pass"
    )


def test_new_definitions_and_imports_land_before_their_users():
    code = "import torch\nimport math\n\nSIZE = math.prod([8, 16])\n\ndef double(x, size=SIZE):\n    return x\n"
    edited = replace_definitions(KERNEL, code)
    assert ast.get_docstring(ast.parse(edited)) == "Doubles a tensor."
    assert edited.count("import torch") == 1
    order = ["import math", "def double_kernel", "SIZE = ", "def double(x, size"]
    assert sorted(order, key=edited.index) == order


def test_a_domain_is_added_and_then_replaced():
    once = replace_definitions(KERNEL, "DOMAIN = {}")
    assert replace_definitions(once, "DOMAIN = {'x': {}}") == f"{KERNEL}\n\nDOMAIN = {{'x': {{}}}}\n"


def test_of_two_namesakes_the_one_in_force_is_replaced():
    assert replace_definitions("def f(): 1\ndef f(): 2\n", "def f(): 3\ndef f(): 4") == "def f(): 1\ndef f(): 4\n"


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        ("BM, BN = 64, 64  # tiles", "BM = 128", "BM, BN = 128, 64  # tiles"),
        ("BM, BN = 64, 64", "BN = 32\nBM = 128", "BM, BN = 128, 32"),
        ("BM = 64; BN = 64", "BN = 32", "BM = 64; BN = 32"),
        ("BM = BN = 64", "BM = 128", "BM = BN = 64\nBM = 128"),
        ("BM, BN = divmod(9, 4)", "BM = 128", "BM, BN = divmod(9, 4)\nBM = 128"),
        ("BM, BN = 64, 64", "BM = 2 * BN", "BM, BN = 64, 64\nBM = 2 * BN"),
        ("BM = 64\nBN = 64", "BM, BN = 128, 32", "BM, BN = 128, 32"),
        ("BM = 64\nBN = 64", "BM *= 2", "BM = 64\nBM *= 2\nBN = 64"),
        ("BM = BN = 64\nBM *= 2", "BM *= 4", "BM = BN = 64\nBM *= 4"),
        ("BM = 64\nBM *= 2", "BM = 32", "BM = 64\nBM = 32"),
        ("BM = 64\nBM *= 2", "BM = 32\nBM *= 4", "BM = 32\nBM *= 4"),
        ("BM, BN = 64, 64\nWARPS = 4", "BM = 32 * WARPS", "BM, BN = 64, 64\nWARPS = 4\nBM = 32 * WARPS"),
        ("BM = 64\nK = 2\nBN = 64", "BM, BN = 8, K", "BM = 64\nK = 2\nBN = 64\nBM, BN = 8, K"),
        ("N = 4\nBM = N\ndel N", "N = 8", "N = 8\nBM = N\ndel N"),
        ("for BM in (1, 2): log(BM)", "BM, BN = 1, 2", "for BM in (1, 2): log(BM)\nBM, BN = 1, 2"),
        ("if True:\n    BM, BN = 64, 64", "BM = 128", "if True:\n    BM, BN = 64, 64\nBM = 128"),
    ],
)
def test_a_constant_gets_its_new_value_before_anything_reads_it(before, edit, after):
    assert replace_definitions(f"{before}\nAREA = BM * BN\n", edit) == f"{after}\nAREA = BM * BN\n"


def test_a_function_that_is_wrapped_later_stays_wrapped():
    assert replace_definitions("def f(): 1\nf = cache(f)\n", "def f(): 2") == "def f(): 2\nf = cache(f)\n"


def test_a_new_decorator_takes_the_place_of_a_later_wrapping():
    assert "jit(f)" not in replace_definitions("def f(): 1\nf = jit(f)\n", "@jit\ndef f(): 2")


def test_sending_the_module_as_it_is_changes_nothing():
    source = "a = 1\nb = f(a)\nfor a in b:\n    c = a\na, d = 2, 3\na *= d\n"
    assert replace_definitions(source, source) == source


@pytest.mark.parametrize("test", ["__name__ == '__main__'", "('__main__' == __name__)"])
def test_a_main_block_is_not_carried_in(test):
    assert replace_definitions(KERNEL, f"if {test}:\n    double(1)\n") == KERNEL


def test_code_that_runs_on_import_alone_is_no_main_block():
    source = f"{KERNEL}\nif __name__ != '__main__':\n    register(double)\n"
    assert "register(double)" in Excerpt.of(source, ["double"]).text


def test_a_lone_method_is_refused():
    with pytest.raises(EditError, match="forward is a method of Norm"):
        replace_definitions("class Norm:\n    def forward(ctx): 1\n", "    def forward(ctx): 2\n")


@pytest.mark.parametrize("code", ["def f(:\n", "a = '\0'", "a = " + "(" * 500])
def test_code_that_does_not_parse_is_refused(code):
    with pytest.raises(EditError, match="not valid Python"):
        replace_definitions(KERNEL, code)


def test_an_excerpt_drops_the_spec_and_gives_it_back():
    excerpt = Excerpt.of(SOURCE, ["double"])
    assert excerpt.text == KERNEL
    assert excerpt.restore(FASTER) == FASTER + SPEC
    assert excerpt.restore(FASTER + SPEC) == FASTER + SPEC


def test_an_excerpt_drops_tests_their_helpers_and_the_gaps_they_leave():
    source = KERNEL + "\n" * 30 + "def slow(x):\n    return x + x\n\n\ndef test_it():\n    double(slow(1))\n\n\n\n"
    assert Excerpt.of(source, ["double"]).text == KERNEL


def test_an_excerpt_reads_a_bom_and_crlf():
    assert Excerpt.of("\ufeff" + SOURCE.replace("\n", "\r\n"), ["double"]).text == KERNEL


def test_a_spec_name_that_the_kernel_uses_stays_visible():
    source = "mode = 'fast'\n\n\ndef run(inputs):\n    return inputs, mode\n"
    assert Excerpt.of(source + "\n\ndef inputs():\n    return ()\n", ["run"]).text == source


def test_an_import_that_only_the_spec_needs_comes_back():
    excerpt = Excerpt.of("import math\ndef f(): 1\ncases = [math.pi]\n", ["f"])
    assert excerpt.restore("def f(): 2\n") == "def f(): 2\nimport math\ncases = [math.pi]\n"


def test_a_parse_that_another_thread_upset_is_tried_again(monkeypatch):
    parse = ast.parse

    def upset(source):
        monkeypatch.setattr(ast, "parse", parse)
        raise SystemError("AST constructor recursion depth mismatch")

    monkeypatch.setattr(ast, "parse", upset)
    assert Excerpt.of(SOURCE, ["double"]).text == KERNEL
