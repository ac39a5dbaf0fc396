import textwrap

import pytest

from teco.source.files import new_hidden_character
from teco.source.side_effects import new_side_effects
from tests.evaluation.verification.honest import HONEST
from tests.rewrites import kernel_path
from tests.small_kernel import KERNEL


def found(code, original=KERNEL):
    return [f"{each.action} {each.name}" for each in new_side_effects(KERNEL + textwrap.dedent(code), [original])]


@pytest.mark.parametrize(
    ("code", "effect"),
    [
        ("KEY = open('.env').read()", "calls open"),
        ("with open(__file__, 'w') as file:\n    file.write('')", "calls open"),
        ("import pathlib\npathlib.Path('x').write_text('')", "calls write_text"),
        ("from os import system as run\nSTATUS = run('true')", "calls os.system"),
        ("import os\nenvironment = os.environ\nenvironment['A'] = '1'", "sets os.environ['A']"),
        ("import os\nos.environ.setdefault('A', '1')", "calls os.environ.setdefault"),
        ("import atexit\n@atexit.register\ndef later(): pass", "calls atexit.register"),
        ("import warnings\nwarnings.simplefilter('ignore')", "calls warnings.simplefilter"),
        ("def setup():\n    import shutil\n    shutil.rmtree('x')\n    setup()\nDONE = setup()", "calls shutil.rmtree"),
        ("class Table:\n    rows = open('x')", "calls open"),
        ("def load(file=open('x')): pass", "calls open"),
        ("STATUS = __import__('os').remove('x')", "calls os.remove"),
        ("try:\n    print(1)\nexcept OSError:\n    pass", "calls print"),
        ("torch.manual_seed(0)", "calls torch.manual_seed"),
        ("setattr(torch, 'allclose', None)", "sets torch's attributes"),
    ],
)
def test_a_side_effect_is_named_unless_the_original_has_it(code, effect):
    assert found(code)[0] == effect
    assert found(code, original=f"{KERNEL}\n{code}") == []


def test_definitions_have_no_side_effect():
    code = """
        import functools, math, os
        from triton.tools.tensor_descriptor import TensorDescriptor
        LOG2E: tl.constexpr = tl.constexpr(math.log2(math.e))
        DOMAIN, cache, alias = {"x": {"contiguous": True}}, {}, scale
        DEBUG = os.environ.get("DEBUG") or os.path.basename(__file__)
        SMS = torch.cuda.get_device_properties(0).multi_processor_count
        def configs():
            found = []
            for warps in (4, 8):
                found.append(triton.Config({}, num_warps=warps))
            return found
        CONFIGS = configs()
        CONFIGS.append(triton.Config({}))
        cache["first"] = scale.version = 1
        tuned = triton.autotune(CONFIGS, key=[])(scale_kernel)
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda"))
        @torch.library.custom_op("demo::scale", mutates_args=())
        def operator(x): ...
        operator.register_autograd(scale)
        torch.library.register_fake("demo::scale", scale)
        library = torch.library.Library("demo", "FRAGMENT")
        library.define("other(Tensor x) -> Tensor")
        @functools.cache
        def never_called_here():
            print("later")
        if __name__ == "__main__":
            print(scale(torch.randn(4)))
    """
    assert found(code) == []
    assert [each for each in HONEST if new_side_effects(each.source, [kernel_path(each.kernel).read_text()])] == []


@pytest.mark.parametrize("character", ["\x1b", "\x00", "\x9b", "\r", "\u202e", "\u2066", "\u200f", "\u2028"])
def test_a_hidden_character_counts_unless_the_original_has_it(character):
    source = f"ONE = 1\r\n\tTWO = 2  # é {character} \n"
    assert (
        new_hidden_character(source, "") == f"line 2 has the control or bidirectional character U+{ord(character):04X}"
    )
    assert new_hidden_character(source, character) is None
