"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from macft.cache import recall, remember
from macft.errors import MacftError, first_line, require_utf8
from macft.models.weights.shards import ANY, INDEX, SINGLE, indexed_names, weight_names
from macft.models.weights.tensor_files import StoredTensor, dtype_named, list_tensors
from macft.notices import notice

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_ADAPTER_FILES = ["adapter_model.safetensors", "adapters.safetensors"]
# Without these a model may still open, and then be another than the one on the Hub.
_FILES_THAT_MUST_BE_CACHED = [
    *("config.json", "generation_config.json", "adapter_config.json", "macft.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", *_ADAPTER_FILES),
]
_CONVERTER, _CONVERSION_TITLE = "SFconvertbot", "Adding `safetensors` variant of this model"
# The Hub's client has changed its HTTP library before, so its base error is taken from the client.
NETWORK_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    *(base for base in errors.HfHubHTTPError.__mro__ if base.__name__ == "HTTPError"),
)


@dataclass(frozen=True)
class ModelFiles:
    """A model or adapter whose small files are at hand. Its weights are fetched only when asked for."""

    name: str
    """A folder, or a Hub id with any `@revision`."""
    folder: Path
    on_hub: bool

    @property
    def plain_name(self) -> str:
        """Without the revision, as other libraries take it."""
        return split_revision(self.name)[0] if self.on_hub else self.name

    @property
    def revision(self) -> str | None:
        return split_revision(self.name)[1] if self.on_hub else None

    def weight_files(self) -> list[Path]:
        folder = self._weights_folder
        paths = [folder / name for name in weight_names(folder)]
        missing = [path.name for path in paths if not path.is_file()]
        if missing and any(folder.glob("pytorch_model*.bin")):
            raise _only_pickles(self.name)
        if missing:
            raise MacftError(f"{self.name} lacks its weights: {missing[0]} is not there.")
        return paths

    def needs_download(self) -> bool:
        return self.on_hub and not _has_weights(self.folder) and not self._known_conversion()

    def headers(self) -> dict[str, StoredTensor]:
        """Of the weights, wherever they are. Those still on the Hub cannot be read through them."""
        files = None
        if self.needs_download():  # Pickled weights have no headers, until their conversion is fetched.
            with _explained(self.name), suppress(errors.NotASafetensorsRepoError, errors.SafetensorsParsingError):
                metadata = huggingface_hub.get_safetensors_metadata(self.plain_name, revision=self.folder.name)
                files = metadata.files_metadata
        if files is None:
            return {name: tensor for path in self.weight_files() for name, tensor in list_tensors(path).items()}
        return {
            name: StoredTensor(
                Path(path), 0, dtype_named(one.dtype, name, Path(path)), tuple(one.shape), file.metadata.get("format")
            )
            for path, file in files.items()
            for name, one in file.tensors.items()
        }

    def has_weights(self) -> bool:
        return _has_weights(self.folder) or (self.on_hub and bool(self._known_conversion()))

    @cached_property
    def _weights_folder(self) -> Path:
        if not self.on_hub or (self.folder / SINGLE).is_file():
            return self.folder
        with _explained(self.name):
            return self._known_conversion() or self._download_weights()

    def _download_weights(self) -> Path:
        # The index may be stale, so a single file is asked for too, and any others if those that it names are gone.
        for patterns in ([SINGLE, *indexed_names(self.folder)], [ANY]):
            # The snapshot's folder is named after its commit, which keeps the weights in step with the config.
            _download(self.plain_name, patterns, self.folder.name, quietly=_has_weights(self.folder))
            if _has_weights(self.folder):
                return self.folder
        reference = self._find_conversion()
        notice(f"{self.name} has only pickled weights. Using the Hub's conversion, {reference}.")
        folder = _download(self.plain_name, [INDEX, ANY], reference, quietly=False)
        remember("conversions", str(self.folder), {"folder": str(folder)})
        return folder

    def _find_conversion(self) -> str:
        """An open pull request of the Hub's own converter, made from the commit whose config is in use."""
        for proposal in huggingface_hub.get_repo_discussions(self.plain_name, author=_CONVERTER):
            is_conversion = proposal.is_pull_request and proposal.title == _CONVERSION_TITLE
            if is_conversion and proposal.author == _CONVERTER and proposal.status == "open":
                commits = huggingface_hub.list_repo_commits(self.plain_name, revision=proposal.git_reference)
                if [commit.commit_id for commit in commits[1:2]] == [self.folder.name]:
                    return str(proposal.git_reference)
        raise _only_pickles(self.name)

    def _known_conversion(self) -> Path | None:
        known = recall("conversions", str(self.folder))
        return Path(known["folder"]) if known and _has_weights(Path(known["folder"])) else None


def locate(name: str) -> ModelFiles:
    path = Path(name).expanduser()
    if path.is_dir():
        require_utf8(path, "the model")
        return ModelFiles(str(path.absolute()), path.absolute(), on_hub=False)
    if path.exists():
        raise MacftError(f"{name} is a file. Give the folder that holds the model or adapter, or a Hub id.")
    repo_id, revision = split_revision(name)
    if path.is_absolute() or name.startswith(".") or repo_id.count("/") > 1:
        raise MacftError(f"There is no folder {name}.")
    if revision and Path(repo_id).is_dir():
        raise MacftError(f"{repo_id} is a folder, and only a model on the Hub has revisions such as {revision}.")
    with _explained(name):
        try:
            folder = _download(repo_id, _SMALL_FILES + _ADAPTER_FILES, revision, quietly=True)
        except errors.LocalEntryNotFoundError as error:
            if not getattr(error, "snapshot_path", None):
                raise
            # Offline, the cache may have been filled by transformers, which fetches only the files that it reads.
            folder = _download(repo_id, _FILES_THAT_MUST_BE_CACHED, revision, quietly=True, offline=True)
    return ModelFiles(name, folder, on_hub=True)


def split_revision(name: str) -> tuple[str, str | None]:
    """`owner/name@revision` as its two parts. The revision is a branch, a tag or a commit."""
    repo_id, _, revision = name.partition("@")
    return repo_id, revision or None


def hub_id(name: str) -> str | None:
    """The model's name on the Hub, if it is that or a folder in the Hub's cache."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]", name):
        return "/".join(cached.groups())
    repo_id = split_revision(name)[0]
    return repo_id if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo_id) and not Path(name).exists() else None


def download_folder() -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


def _download(name: str, patterns: list[str], revision: str | None, *, quietly: bool, offline: bool = False) -> Path:
    with nullcontext() if not quietly or are_progress_bars_disabled() else _no_progress_bars():
        found = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=offline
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


def _has_weights(folder: Path) -> bool:
    return all((folder / name).is_file() for name in weight_names(folder))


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
    except errors.RevisionNotFoundError:
        repo_id, revision = split_revision(name)
        raise MacftError(f"{repo_id} has no branch, tag or commit named {revision or 'main'}.") from None
    except errors.HFValidationError:
        raise MacftError(f"{name} is neither a folder here nor a Hub id such as owner/model.") from None
    except NETWORK_ERRORS as error:
        raise MacftError(
            f"{name} is not a folder here, and the Hub did not serve it ({first_line(error)}). "
            f"Check the name and the connection. If it is gated or private: {_how_to_get_access(name)}"
        ) from None


def _how_to_get_access(name: str) -> str:
    repo_id = split_revision(name)[0]
    return f"Request access at https://huggingface.co/{repo_id}, then log in with `hf auth login` or set HF_TOKEN."
