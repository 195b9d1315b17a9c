"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from macft.errors import MacftError, first_line
from macft.files import read_json
from macft.notices import notice

INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_ADAPTER_FILES = ["adapter_model.safetensors", "adapters.safetensors"]
_CONVERSION_TITLE = "Adding `safetensors` variant of this model"
# The Hub's client has changed its HTTP library before, so its base error is taken from the client.
NETWORK_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    *(base for base in errors.HfHubHTTPError.__mro__ if base.__name__ == "HTTPError"),
)


@dataclass(frozen=True)
class ModelFiles:
    """A model or adapter whose small files are at hand. Its weights are fetched only when asked for."""

    name: str
    folder: Path
    on_hub: bool

    def weight_files(self) -> list[Path]:
        folder = self.folder
        if self.on_hub and not self._has_weights():
            with _explained(self.name):
                folder = self._download_weights()
        paths = [folder / name for name in _weight_names(folder)]
        missing = [path.name for path in paths if not path.is_file()]
        if missing and any(folder.glob("pytorch_model*.bin")):
            raise _only_pickles(self.name)
        if missing:
            raise MacftError(f"{self.name} lacks its weights: {missing[0]} is not there.")
        return paths

    def needs_download(self) -> bool:
        return self.on_hub and not self._has_weights()

    def _has_weights(self) -> bool:
        return all((self.folder / name).is_file() for name in _weight_names(self.folder))

    def _download_weights(self) -> Path:
        # The snapshot's folder is named after its commit, which keeps the weights in step with the config.
        _download(self.name, _weight_names(self.folder), self.folder.name)
        if self._has_weights():
            return self.folder
        for proposal in huggingface_hub.get_repo_discussions(self.name, author="SFconvertbot"):
            if proposal.is_pull_request and proposal.title == _CONVERSION_TITLE:
                notice(f"{self.name} has only pickled weights. Using the Hub's conversion, {proposal.git_reference}.")
                return _download(self.name, [INDEX, "model*.safetensors"], proposal.git_reference)
        raise _only_pickles(self.name)


def locate(name: str) -> ModelFiles:
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(str(path.absolute()), path.absolute(), on_hub=False)
    if path.exists():
        raise MacftError(f"{name} is a file. Give the folder that holds the model or adapter, or a Hub id.")
    if path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise MacftError(f"There is no folder {name}.")
    with _explained(name):
        folder = _download(name, _SMALL_FILES + _ADAPTER_FILES)
    return ModelFiles(name, folder, on_hub=True)


def hub_id(name: str) -> str | None:
    """The model's name on the Hub, if it is that or a folder in the Hub's cache."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]", name):
        return "/".join(cached.groups())
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name).exists() else None


def download_folder() -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    is_small = revision is None  # Only weights take long enough to need a progress bar.
    with nullcontext() if not is_small or are_progress_bars_disabled() else _no_progress_bars():
        found = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    return Path(str(found))


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # It warns if the user's environment insists on them.
        disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


def _weight_names(folder: Path) -> list[str]:
    if (folder / INDEX).is_file() and not (folder / "model.safetensors").is_file():
        return sorted({Path(name).name for name in read_json(folder / INDEX).get("weight_map", {}).values()})
    return sorted(path.name for path in folder.glob("model*.safetensors")) or ["model.safetensors"]


def _only_pickles(name: str) -> MacftError:
    return MacftError(
        f"{name} has no safetensors weights, and macft opens no pickled file. "
        "If you trust it, load it in transformers and call save_pretrained."
    )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise MacftError(f"{name} is a gated model. {_how_to_get_access(name)}") from None
    except errors.HFValidationError:
        raise MacftError(f"{name} is neither a folder here nor a Hub id such as owner/model.") from None
    except NETWORK_ERRORS as error:
        raise MacftError(
            f"{name} is not a folder here, and the Hub did not serve it ({first_line(error)}). "
            f"Check the name and the connection. If it is gated or private: {_how_to_get_access(name)}"
        ) from None


def _how_to_get_access(name: str) -> str:
    return f"Request access at https://huggingface.co/{name}, then log in with `hf auth login` or set HF_TOKEN."
