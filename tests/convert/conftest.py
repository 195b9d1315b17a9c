import pytest


@pytest.fixture
def plain_rounding():
    """Quantized exports round to the nearest value."""
