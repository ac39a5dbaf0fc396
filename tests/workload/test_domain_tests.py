import pytest

from teco.records.calls import Argument, Call, TensorMeta
from teco.records.errors import InputError
from teco.workload.domain import domain_source, read_domain

CALL = Call(
    (
        Argument("self.w", "tensor", TensorMeta((6, 0), (1, 6), "float16")),
        Argument("eps", "scalar", value=1e-5),
        Argument("mode", "scalar", value="eps"),
        Argument("bias", "scalar"),
    )
)


def domain(*tests):
    return read_domain(f"DOMAIN = { ({'self.w.shape[0]': {'multiple_of': 2}, 'if': list(tests)})!r}")


@pytest.mark.parametrize(
    ("test", "admits"),
    [
        ("eps == 1e-05 and mode == 'eps' and bias is None", True),
        ("self.w.dtype == torch.float16 and self.w.ndim == 2", True),
        ("self.w.stride(1) == max(self.w.shape[0], 1)", True),
        ("eps > 1 or self.w is None", False),
        ("self.w.shape[0] % self.w.shape[1] == 0", False),
        ("self.w.shape[2] > 0", False),
    ],
)
def test_a_test_reads_sizes_strides_and_options(test, admits):
    assert domain(test).admits(CALL) == admits


@pytest.mark.parametrize(
    "test", ["print(1)", "eps.__class__", "2**eps", "[eps]", "mode == 'a b'", "eps ==", "(x := 1)"]
)
def test_any_other_code_is_refused(test):
    with pytest.raises(InputError, match="A test has"):
        domain(test)


def test_a_domain_is_written_as_it_is_read():
    given = domain("eps < 1 or bias is None")
    assert read_domain(domain_source(given)) == given
