import pytest
import torch

from teco.records.kernel import Location
from teco.worker.interpreter.parsing.nodes import Type
from teco.worker.interpreter.parsing.parser import ParseError, parse_module
from teco.worker.interpreter.parsing.syntax import parse_type
from tests.worker.interpreter import kernels
from tests.worker.interpreter.launching import compile_ir

OLDER_SPELLING = r"""
#loc = loc("/my kernels/caf\C3\A9 (1).py":3:0)
module {
  tt.func public @k(%arg0: !tt.ptr<f16, 1> {tt.divisibility = 16 : i32} loc(#loc), %arg1: i1 loc(#loc)) {
    %cst = arith.constant dense<0xFC00> : tensor<4x8xf16> loc(#loc1)
    tt.assert %arg1, "a \22b\22 : {", "f.py", "k", 7 : i1 loc(#loc1)
    cf.br ^bb2(%arg1 : i1) loc(#loc1)
  ^bb1:  // pred: ^bb2
    %2:2 = novel.op fast %1 {depth = 3 : i32} : f32 -> (f32, i1) loc(#loc1)
    tt.return loc(#loc1)
  ^bb2(%0: i1 loc(unknown)):  // pred: ^bb0
    %1 = arith.uitofp %0 : i1 to f32 loc(#loc1)
    cf.br ^bb1 loc(#loc1)
  } loc(#loc)
} loc(#loc)
#loc1 = loc("/my kernels/caf\C3\A9 (1).py":5:4 to :9)
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_older_spellings_unknown_ops_and_late_definitions(newline):
    function = parse_module(OLDER_SPELLING.replace("\n", newline)).entry
    constant, assertion, jump, novel, _, conversion, _ = function.body.walk()
    assert function.arguments[0].type == Type("f16", is_pointer=True)
    assert function.arguments[0].attributes == {"tt.divisibility": "16"}
    assert (constant.attributes["value"], constant.result.type) == ("dense<0xFC00>", Type("f16", (4, 8)))
    assert constant.location == Location("/my kernels/café (1).py", 5)
    assert assertion.keywords[0] == 'a "b" : {'
    assert jump.successors[0].operands == (function.arguments[1],)
    assert (novel.keywords, novel.attributes) == (("fast",), {"depth": "3"})
    assert novel.operands == conversion.results
    assert [result.type.element for result in novel.results] == ["f32", "i1"]


@pytest.mark.parametrize("text", ["!tt.tensordesc<tensor<8x4xf16>>", "!tt.tensordesc<8x4xf16>", "<8x4xf16>"])
def test_spellings_of_a_descriptor(text):
    assert parse_type(text) == Type("f16", (8, 4), container="tensordesc")


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_ttgir_keeps_its_layouts(capability):
    x = torch.empty(0, dtype=torch.float16)
    tiles = {"TILE": 128, "DEPTH": 32, "PRECISION": None}
    module = parse_module(compile_ir(kernels.matmul, x, x, x, 9, 9, 9, stage="ttgir", capability=capability, **tiles))
    ops = list(module.entry.body.walk())
    assert module.attributes["ttg.num-warps"] == "4"
    store = next(op for op in ops if op.name == "tt.store")
    assert "sizePerThread" in module.aliases[store.operands[0].type.encoding]
    assert any(result.type.container == "memdesc" for op in ops for result in op.results)
    loop = next(op for op in ops if op.name == "scf.for")
    assert [value.type for value in loop.operands[3:]] == [value.type for value in loop.results]


@pytest.mark.parametrize("text", ["", "def f(): pass", "module {\n}", OLDER_SPELLING.replace("fast %1", "fast %9")])
def test_other_text_is_refused(text):
    with pytest.raises(ParseError):
        parse_module(text)
