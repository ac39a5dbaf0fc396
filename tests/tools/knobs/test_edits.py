import ast

import pytest

from teco.tools.knobs.edits import SourceEditor


@pytest.mark.parametrize("comma", ["", ","])
def test_a_comment_stays_with_the_parameter_that_was_last(comma):
    source = f"def kernel(\n    x,\n    stride{comma}  # of x\n):\n    pass\n"
    editor = SourceEditor(source)
    editor.add_parameters(ast.parse(source).body[0], ["rows", "ROWS"])
    assert editor.result() == "def kernel(\n    x,\n    stride,  # of x\n    rows,\n    ROWS,\n):\n    pass\n"
