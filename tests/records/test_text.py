import json

import pytest

from teco.mcp.calls import reply_text
from teco.records.results import OptimizedCase
from teco.records.text import gist, printable, visible


@pytest.mark.parametrize("hidden", "\x1b\r\x9b\u061c\u200f\u202e\u2066\u2028\u200b\U000e0041", ids=ascii)
def test_a_hidden_character_is_dropped_or_spelled_out(hidden):
    text, spelled = f"é\t{hidden}中\n", f"é\t{ascii(hidden)[1:-1]}中\n"
    assert (printable(text), visible(text), reply_text(text)) == ("é\t中\n", spelled, spelled)
    assert json.loads(reply_text([OptimizedCase("", 1.0, 1.0, text)]))[0]["strategy"] == spelled


def test_a_gist_keeps_the_complaint_that_follows_quoted_source():
    quoted = "    x = tl.load(x_ptr + at)\n" * 40
    assert (
        gist(f"CompilationError: at 3:8:\n{quoted}KeyError: fp16\n") == "CompilationError: at 3:8: ... KeyError: fp16"
    )
    assert gist("one\ntwo") == "one two"
