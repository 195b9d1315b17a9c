import pytest

from macft.convert.formats.gguf_model import GgufFormat
from macft.convert.formats.mlx_model import MlxFormat


@pytest.fixture
def plain_rounding(monkeypatch):
    """Quantized exports round to the nearest value."""
    for export_format in (GgufFormat, MlxFormat):
        monkeypatch.setattr(export_format, "grids", lambda *_: {})
