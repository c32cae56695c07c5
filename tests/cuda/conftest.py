import pytest
from emulated_gpu import any_gpu


@pytest.fixture(autouse=True)
def gpu():
    """Every test here runs on a GPU if there is one, and otherwise under its emulation."""
    with any_gpu():
        yield
