"""Uploading a run's result or an export to the Hugging Face Hub, in one commit. Nothing on disk is changed."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from macft.adapters.metadata import AdapterMetadata, read_metadata
from macft.adapters.reading import CONFIG
from macft.adapters.run_results import refuse_untrained, say_if_diverged
from macft.convert.formats.hf import MODEL_WEIGHT_FILES
from macft.convert.formats.registry import FORMATS, format_of_files
from macft.convert.hub.card import model_card
from macft.errors import MacftError, first_line, listing
from macft.files import read_json
from macft.models.hub import NETWORK_ERRORS, hub_id
from macft.notices import notice
from macft.ownership.records import (
    METADATA,
    RUN,
    SENTENCE_MODULE_NAMES,
    current_run,
    matching_files,
    refuse_damaged_weights,
    result_folder,
)

# Only these and the formats' `upload_globs` leave the machine, whatever else lies in the folder.
_SHARED_GLOBS = (METADATA, "tokenizer*", "chat_template.jinja", "special_tokens_map.json", "vocab.*", "merges.txt")
_CONFIGS_WITH_LOCAL_PATHS = (CONFIG, "config.json", "tokenizer_config.json")
_HUB_FAILURES: tuple[type[Exception], ...] = (*NETWORK_ERRORS, RuntimeError, ValueError)
_ACCESS_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_HOW_TO_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, using a token that can write."


def check_login(repo: str) -> None:
    """Refuses a login with which a later push to `repo` would fail."""
    with _explaining_hub_errors(repo):
        account = huggingface_hub.HfApi().whoami()
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise MacftError(f"The Hub token can only read, so the push to {repo} would fail. {_HOW_TO_LOG_IN}")


def push(path: Path, repo: str, *, public: bool = False, base: str | None = None) -> str:
    """Uploads a run, an exported folder or an exported file with a model card, and returns the repository's URL.

    `base` is the base model's Hub id, for a model whose own files do not give it.
    """
    is_run = (path / RUN).is_file()
    result_path = result_folder(current_run(path)) if is_run else path
    refuse_untrained(result_path)
    say_if_diverged(result_path)
    refuse_damaged_weights(result_path)

    files = _uploadable_files(result_path)
    export_format = format_of_files(files)
    if export_format is None:
        raise MacftError(f"{path} is neither a finished run nor an export.")
    files = export_format.with_required_files(files)
    metadata = read_metadata(result_path) or AdapterMetadata()
    base_model = _base_model_id(result_path, metadata, base)

    with _explaining_hub_errors(repo):
        api = huggingface_hub.HfApi()
        url, is_new = _open_repository(api, repo, public)
        uploads = {file.name: _without_local_paths(file, base_model) for file in files}
        uploads |= {file.relative_to(result_path).as_posix(): file for file in _sentence_module_files(result_path)}
        uploads["README.md"] = model_card(url.repo_id, export_format, metadata, base_model, files).encode()

        stale_files = []
        if not is_new:
            repo_files = api.list_repo_files(url.repo_id)
            stale_files = _stale_files(repo_files, uploads, replaces=export_format.replaces_earlier_push(files))
        if stale_files:
            notice(f"Removing {listing(stale_files, 4)} of an earlier upload. The repository's history keeps them.")

        additions = [huggingface_hub.CommitOperationAdd(name, content) for name, content in uploads.items()]
        deletions = [huggingface_hub.CommitOperationDelete(name) for name in stale_files]
        api.create_commit(url.repo_id, [*additions, *deletions], commit_message="Upload with macft")
    return str(url)


def _uploadable_files(path: Path) -> list[Path]:
    """Returns the files in a folder that belong to a model, or `path` itself if it is a file."""
    if path.is_file():
        return [path]
    globs = set(_SHARED_GLOBS)
    for export_format in FORMATS.values():
        globs.update(export_format.upload_globs)
    matches = {match for glob in globs for match in path.glob(glob)}
    return sorted(match for match in matches if match.is_file())


def _sentence_module_files(path: Path) -> list[Path]:
    """Returns an embedding model's own files. Their names in subfolders would mislead a format, so they stay apart."""
    return [path / name for name in sorted(matching_files(path, SENTENCE_MODULE_NAMES))]


def _base_model_id(folder: Path, metadata: AdapterMetadata, base_option: str | None) -> str | None:
    """Returns the base model's Hub id: from `--base`, or else from the adapter's config or macft.json."""
    if base_option and hub_id(base_option) is None:
        raise MacftError(f"--base should be a Hub id, such as owner/model, not {base_option}.")
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    recorded_name = config.get("base_model_name_or_path") or config.get("model") or metadata.base_model
    base_model = hub_id(base_option or recorded_name or "")
    if base_model is None:
        notice("The base model's Hub id is not known, so the card cannot name it. Give it with --base owner/model.")
    return base_model


def _open_repository(api: huggingface_hub.HfApi, repo: str, public: bool) -> tuple[huggingface_hub.RepoUrl, bool]:
    """Creates the repository unless it exists. Returns its URL, and whether it is new."""
    try:
        return api.create_repo(repo, private=not public), True
    except errors.HfHubHTTPError as error:
        # A token that is scoped to one repository may create none, and is told so even if that one exists.
        if error.response.status_code not in (*_ACCESS_DENIED, HTTPStatus.CONFLICT):
            raise
        creation_error = error

    repo_id = repo
    if "/" not in repo:
        repo_id = f"{api.whoami()['name']}/{repo}"
    try:
        existing = api.model_info(repo_id)
    except errors.HfHubHTTPError:
        raise creation_error from None
    if not public and existing.private is False:
        raise MacftError(f"{repo_id} exists and is public. Add --public to upload to it anyway.")
    return huggingface_hub.RepoUrl(f"{api.endpoint}/{repo_id}", api.endpoint), False


def _stale_files(repo_files: list[str], uploaded: Collection[str], *, replaces: bool) -> list[str]:
    """Returns the repository's files that the commit should remove.

    These are any weights that a loader would take in place of the new ones. If the upload `replaces` a model that macft
    pushed earlier, they also include the weights and configs of that one, whatever its format.
    """
    patterns = []
    if any(re.fullmatch(MODEL_WEIGHT_FILES, name) for name in uploaded):
        patterns.append(MODEL_WEIGHT_FILES)
    if replaces and METADATA in repo_files:
        patterns += [export_format.written_files for export_format in FORMATS.values()]
        patterns += [r"chat_template\.jinja", SENTENCE_MODULE_NAMES]

    left_over = [name for name in repo_files if name not in uploaded]
    return [name for name in left_over if any(re.fullmatch(pattern, name) for pattern in patterns)]


def _without_local_paths(file: Path, base_model: str | None) -> Path | bytes:
    """Returns what to upload for a file: a config's text with each local path cut to its last part, or the file."""
    if file.name not in _CONFIGS_WITH_LOCAL_PATHS:
        return file
    config = {}
    for key, value in read_json(file).items():
        if base_model and key in ("base_model_name_or_path", "model"):
            value = base_model
        elif isinstance(value, str) and _is_local_path(value):
            value = Path(value).name
        config[key] = value
    return json.dumps(config, indent=2).encode()


def _is_local_path(text: str) -> bool:
    if len(text) < 2:  # A lone "/" or "~" may be one of the tokenizer's tokens.
        return False
    return Path(text).is_absolute() or text.startswith(("~", "./", "../"))


@contextmanager
def _explaining_hub_errors(repo: str) -> Iterator[None]:
    """Checks the repository's name and that there is a token, and turns the Hub client's errors into `MacftError`s."""
    try:
        validate_repo_id(repo)
        if huggingface_hub.get_token() is None:
            raise MacftError(f"Pushing to {repo} needs a Hub login, and there is no token. {_HOW_TO_LOG_IN}")
        yield
    except errors.HFValidationError:
        raise MacftError(f"{repo} is not a repository name such as owner/name.") from None
    except _HUB_FAILURES as error:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status in _ACCESS_DENIED:
            raise MacftError(
                f"The Hub refused access to {repo} ({status}). Check the owner's name. {_HOW_TO_LOG_IN}"
            ) from None
        cause = first_line(error)
        token = huggingface_hub.get_token()
        if token:
            cause = cause.replace(token, "…")
        raise MacftError(
            f"The push to {repo} failed ({cause}). Nothing here has changed: check the connection, and try again."
        ) from None
