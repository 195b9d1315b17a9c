import sys

import pytest

from macft.errors import MacftError, import_extra, is_importable


def test_a_folder_with_a_packages_name_is_not_that_package(tmp_path, monkeypatch):
    """`python -m macft` has the working directory on its path, and users name folders `peft` and `datasets`."""
    (tmp_path / "only_a_folder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "only_a_folder", raising=False)

    assert not is_importable("only_a_folder")
    assert not is_importable("only_a_folder.core")
    assert not is_importable("no_such_package.core")
    assert is_importable("json")
    with pytest.raises(MacftError, match="needs macft's 'data' extra"):
        import_extra("only_a_folder", "data", "Reading this")
