"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from macft.cache import recall, remember
from macft.errors import MacftError, first_line, require_utf8
from macft.models.weights.shards import ANY_WEIGHT_FILE, INDEX_FILE, SINGLE_FILE, indexed_names, weight_names
from macft.models.weights.tensor_files import StoredTensor, dtype_named, list_tensors
from macft.notices import notice

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_ADAPTER_FILES = ["adapter_model.safetensors", "adapters.safetensors"]
# Without these a model may still open, and then be another than the one on the Hub.
_FILES_THAT_MUST_BE_CACHED = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "macft.json",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    *_ADAPTER_FILES,
]
# The Hub has a bot that converts pickled weights to safetensors, in a pull request of this title.
_CONVERTER = "SFconvertbot"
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
    """The path of a folder, or a Hub id with any `@revision`."""
    folder: Path
    """The local folder. For a model on the Hub it is a snapshot, which is named after its commit."""
    on_hub: bool

    @property
    def plain_name(self) -> str:
        """The name without its revision, as other libraries take it."""
        if not self.on_hub:
            return self.name
        repo_id, _ = split_revision(self.name)
        return repo_id

    @property
    def revision(self) -> str | None:
        """The branch, tag or commit that the name asks for, if any."""
        if not self.on_hub:
            return None
        _, revision = split_revision(self.name)
        return revision

    def fetch(self, names: list[str]) -> None:
        """Downloads those of these files that the Hub has and this machine lacks. They may lie in subfolders."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        if self.on_hub and missing:
            with _explained_hub_errors(self.name):
                _download(self.plain_name, missing, self.folder.name, quietly=True)

    def weight_files(self) -> list[Path]:
        """Returns the paths of the safetensors files, and downloads them first if need be."""
        folder = self._weights_folder
        paths = [folder / name for name in weight_names(folder)]
        missing = [path.name for path in paths if not path.is_file()]
        if missing and any(folder.glob("pytorch_model*.bin")):
            raise _only_pickles_error(self.name)
        if missing:
            raise MacftError(f"{self.name} lacks its weights: {missing[0]} is not there.")
        return paths

    def has_weights(self) -> bool:
        """Tells whether all the weights are on this machine."""
        if _has_weights(self.folder):
            return True
        return self.on_hub and self._known_conversion() is not None

    def needs_download(self) -> bool:
        return self.on_hub and not self.has_weights()

    def headers(self) -> dict[str, StoredTensor]:
        """Lists the weights' tensors, wherever they are. Of those still on the Hub, only the headers are fetched."""
        if self.needs_download():
            # Pickled weights have no headers, until their conversion is fetched.
            no_headers = (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError)
            with _explained_hub_errors(self.name), suppress(*no_headers):
                return self._headers_on_hub()
        tensors: dict[str, StoredTensor] = {}
        for path in self.weight_files():
            tensors |= list_tensors(path)
        return tensors

    def _headers_on_hub(self) -> dict[str, StoredTensor]:
        repository = huggingface_hub.get_safetensors_metadata(self.plain_name, revision=self.folder.name)
        tensors = {}
        for file_name, file in repository.files_metadata.items():
            path = Path(file_name)
            for name, tensor in file.tensors.items():
                tensors[name] = StoredTensor(
                    path,
                    offset=0,
                    dtype=dtype_named(tensor.dtype, name, path),
                    shape=tuple(tensor.shape),
                    framework=file.metadata.get("format"),
                    is_on_hub=True,
                )
        return tensors

    @cached_property
    def _weights_folder(self) -> Path:
        if not self.on_hub or (self.folder / SINGLE_FILE).is_file():
            return self.folder
        with _explained_hub_errors(self.name):
            return self._known_conversion() or self._download_weights()

    def _download_weights(self) -> Path:
        """Downloads the safetensors files, or else the Hub's conversion to them, and returns their folder."""
        # The index may be stale, so a single file is asked for too, and any others if those that it names are gone.
        for patterns in ([SINGLE_FILE, *indexed_names(self.folder)], [ANY_WEIGHT_FILE]):
            # The snapshot's folder is named after its commit, which keeps the weights in step with the config.
            _download(self.plain_name, patterns, self.folder.name, quietly=_has_weights(self.folder))
            if _has_weights(self.folder):
                return self.folder
        reference = self._find_conversion()
        notice(f"{self.name} has only pickled weights. Using the Hub's conversion, {reference}.")
        folder = _download(self.plain_name, [INDEX_FILE, ANY_WEIGHT_FILE], reference, quietly=False)
        remember("conversions", str(self.folder), {"folder": str(folder)})
        return folder

    def _find_conversion(self) -> str:
        """Returns the git reference of the converter's open pull request for the commit whose config is in use."""
        for discussion in huggingface_hub.get_repo_discussions(self.plain_name, author=_CONVERTER):
            is_conversion = discussion.is_pull_request and discussion.title == _CONVERSION_TITLE
            if not is_conversion or discussion.author != _CONVERTER or discussion.status != "open":
                continue
            commits = huggingface_hub.list_repo_commits(self.plain_name, revision=discussion.git_reference)
            # The newest commit is the conversion, and the next is the one that it was made from.
            if len(commits) > 1 and commits[1].commit_id == self.folder.name:
                return str(discussion.git_reference)
        raise _only_pickles_error(self.name)

    def _known_conversion(self) -> Path | None:
        """Returns the folder of a conversion that was downloaded earlier, if it is still there."""
        record = recall("conversions", str(self.folder))
        if record and _has_weights(Path(record["folder"])):
            return Path(record["folder"])
        return None


def locate(name: str) -> ModelFiles:
    """Finds a model or adapter by its folder or Hub id. From the Hub, fetches all but a model's weights."""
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
    with _explained_hub_errors(name):
        try:
            folder = _download(repo_id, _SMALL_FILES + _ADAPTER_FILES, revision, quietly=True)
        except errors.LocalEntryNotFoundError as error:
            if not getattr(error, "snapshot_path", None):
                raise
            # Offline, the cache may have been filled by transformers, which fetches only the files that it reads.
            folder = _download(repo_id, _FILES_THAT_MUST_BE_CACHED, revision, quietly=True, offline=True)
    return ModelFiles(name, folder, on_hub=True)


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits `owner/name@revision` into its two parts. The revision is a branch, a tag or a commit."""
    repo_id, _, revision = name.partition("@")
    return repo_id, revision or None


def hub_id(name: str) -> str | None:
    """Returns the model's id on the Hub, if `name` is one or is a folder in the Hub's cache."""
    in_cache = re.search(r"models--(?P<owner>[\w.-]+?)--(?P<model>[\w.-]+)[/\\]snapshots[/\\]", name)
    if in_cache:
        return f"{in_cache['owner']}/{in_cache['model']}"
    repo_id, _ = split_revision(name)
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo_id) and not Path(name).exists():
        return repo_id
    return None


def download_folder() -> Path:
    """Returns the folder of the Hub's cache."""
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


def _download(name: str, patterns: list[str], revision: str | None, *, quietly: bool, offline: bool = False) -> Path:
    """Downloads the files that match `patterns`, and returns their snapshot's folder.

    Subfolders are left out, unless a pattern names one.
    """
    ignored = None if any("/" in pattern for pattern in patterns) else "*/*"
    with ExitStack() as stack:
        if quietly and not are_progress_bars_disabled():
            stack.enter_context(_no_progress_bars())
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, local_files_only=offline
        )
    return Path(str(folder))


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


def _only_pickles_error(name: str) -> MacftError:
    return MacftError(
        f"{name} has no safetensors weights, and macft opens no pickled file. "
        "If you trust it, load it in transformers and call save_pretrained."
    )


@contextmanager
def _explained_hub_errors(name: str) -> Iterator[None]:
    """Turns the errors of the Hub's client into messages that say what to do."""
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
    repo_id, _ = split_revision(name)
    return f"Request access at https://huggingface.co/{repo_id}, then log in with `hf auth login` or set HF_TOKEN."
