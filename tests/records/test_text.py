from teco.records.text import gist


def test_a_gist_keeps_the_complaint_that_follows_quoted_source():
    quoted = "    x = tl.load(x_ptr + at)\n" * 40
    assert (
        gist(f"CompilationError: at 3:8:\n{quoted}KeyError: fp16\n") == "CompilationError: at 3:8: ... KeyError: fp16"
    )
    assert gist("one\ntwo") == "one two"
