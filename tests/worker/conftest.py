import pytest
from triton.compiler.errors import CompilationError


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """CI also runs these tests on the newest Triton."""
    try:
        return (yield)
    except CompilationError as error:
        if "Block pointers have been removed" in str(error):
            pytest.skip("this Triton has no block pointers")
        raise
