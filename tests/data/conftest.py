import pytest

from macft.recipe_files import load_recipe
from macft.report.summaries import data_summary
from macft.training.setup import open_data


@pytest.fixture
def look(llama, tmp_path):
    """What `macft data` reports of some rows, or of a file written with the given content."""

    def summary(source, content=None, **changes):
        if content is not None:
            source = tmp_path / source
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = {"model": llama, "data.train": source, "data.valid": "none"}
        return data_summary(
            open_data(load_recipe(settings | {k.replace("__", "."): v for k, v in changes.items()}))[2], 100
        )

    return summary
