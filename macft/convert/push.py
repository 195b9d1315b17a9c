"""Uploading an export to the Hugging Face Hub, in one commit. Nothing on disk is changed."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id
from safetensors import safe_open

from macft.adapters.reading import CONFIG, MLX_WEIGHTS, PEFT_WEIGHTS
from macft.adapters.source import (
    AdapterMetadata,
    read_metadata,
    refuse_untrained,
    say_if_diverged,
)
from macft.convert.card import model_card
from macft.convert.gguf.pair import adapter_beside, has_own_adapter, is_adapter, needs_adapter
from macft.errors import MacftError, first_line, listing
from macft.files import read_json
from macft.models.hub import NETWORK_ERRORS, hub_id
from macft.models.weights.tensor_files import list_tensors
from macft.notices import notice
from macft.ownership.records import METADATA, RUN, current_run, refuse_damaged_weights, result_folder

# Only these leave the machine, whatever else lies in the folder.
_FILES = [CONFIG, PEFT_WEIGHTS, MLX_WEIGHTS, METADATA, "config.json", "generation_config.json", "model*.safetensors*"]
_FILES += [
    "tokenizer*",
    "chat_template.jinja",
    "special_tokens_map.json",
    "vocab.*",
    "merges.txt",
    "*.gguf",
    "Modelfile",
]
_MODEL_WEIGHTS = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
_OTHER_PARTS = r"(adapter_model|adapters)\.safetensors|(adapter_|generation_)?config\.json|chat_template\.jinja"
_OTHER_PARTS += r"|(model|model-lora|adapter)\.gguf|Modelfile"
_MAY_NAME_PATHS = (CONFIG, "config.json", "tokenizer_config.json")
_FAILURES: tuple[type[Exception], ...] = (*NETWORK_ERRORS, RuntimeError, ValueError)
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, using a token that can write."


def check_login(repo: str) -> None:
    with _explained(repo):
        metadata = huggingface_hub.HfApi().whoami()
    if metadata.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise MacftError(f"The Hub token can only read, so the push to {repo} would fail. {_LOG_IN}")


def push(path: Path, repo: str, *, public: bool = False, base: str | None = None) -> str:
    """Returns the repository's address."""
    folder = result_folder(current_run(path)) if (path / RUN).is_file() else path
    refuse_untrained(folder)
    say_if_diverged(folder)
    refuse_damaged_weights(folder)
    files = (
        [path]
        if path.is_file()
        else sorted({file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()})
    )
    for file in [file for file in files if _is_gguf(file.name) and needs_adapter(file)]:
        if not has_own_adapter(file):
            raise MacftError(
                f"{file} is only the base, and its adapter {adapter_beside(file).name} is gone or has changed."
            )
        files = sorted({*files, adapter_beside(file)})
    kind = _kind(files)
    if kind is None:
        raise MacftError(f"{path} is neither a finished run nor an export.")
    metadata = (read_metadata(folder) if folder.is_dir() else None) or AdapterMetadata()
    base = _base(folder, metadata, base)
    has_template = any(file.name == "chat_template.jinja" for file in files)
    with _explained(repo):
        api = huggingface_hub.HfApi()
        url, is_new = _repository(api, repo, public)
        contents: dict[str, Path | bytes] = {file.name: _without_paths(file, base) for file in files}
        contents["README.md"] = model_card(url.repo_id, kind, metadata, base, files, has_template).encode()
        operations: list[Any] = [huggingface_hub.CommitOperationAdd(name, value) for name, value in contents.items()]
        stale = [] if is_new else _stale_files(api.list_repo_files(url.repo_id), contents)
        if stale:
            notice(f"Removing {listing(stale, 4)} of an earlier upload. The repository's history keeps them.")
        operations += [huggingface_hub.CommitOperationDelete(name) for name in stale]
        api.create_commit(url.repo_id, operations, commit_message="Upload with macft")
    return str(url)


def _repository(api: huggingface_hub.HfApi, repo: str, public: bool) -> tuple[huggingface_hub.RepoUrl, bool]:
    """Its address, and whether it is new."""
    try:
        return api.create_repo(repo, private=not public), True
    except errors.HfHubHTTPError as error:
        # A token that is scoped to one repository may create none, and is told so even where it exists.
        if error.response.status_code not in (401, 403, 409):
            raise
        refusal = error
    name = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
    try:
        found = api.model_info(name)
    except errors.HfHubHTTPError:
        raise refusal from None
    if not public and found.private is False:
        raise MacftError(f"{name} exists and is public. Add --public to upload to it anyway.")
    return huggingface_hub.RepoUrl(f"{api.endpoint}/{name}", api.endpoint), False


def _stale_files(present: list[str], uploaded: Collection[str]) -> list[str]:
    """An earlier push's model, and any weights that a loader would take in place of the new ones."""
    # A single GGUF file, with its adapter and its card, is added beside.
    replaces_a_push = METADATA in present and not all(_is_gguf(name) or name == "README.md" for name in uploaded)
    patterns = [_MODEL_WEIGHTS] if any(re.fullmatch(_MODEL_WEIGHTS, name) for name in uploaded) else []
    patterns += [_MODEL_WEIGHTS, _OTHER_PARTS] if replaces_a_push else []
    return [name for name in present if name not in uploaded and any(re.fullmatch(p, name) for p in patterns)]


def _kind(files: list[Path]) -> str | None:
    names = {file.name for file in files}
    weights = [file for file in files if file.suffix == ".safetensors"]
    if ggufs := [file for file in files if _is_gguf(file.name)]:
        return "gguf-adapter" if all(map(is_adapter, ggufs)) else "gguf"
    if CONFIG in names and weights:
        return "peft" if PEFT_WEIGHTS in names else "mlx-adapter"
    if "config.json" not in names or not weights:
        return None
    list_tensors(weights[0])  # Refuses a damaged file.
    with safe_open(weights[0], "numpy") as file:
        return "mlx" if (file.metadata() or {}).get("format") == "mlx" else "hf"


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _base(folder: Path, metadata: AdapterMetadata, given: str | None) -> str | None:
    if given and hub_id(given) is None:
        raise MacftError(f"--base should be a Hub id, such as owner/model, not {given}.")
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    found = hub_id(given or config.get("base_model_name_or_path") or config.get("model") or metadata.base_model or "")
    if found is None:
        notice("The base model's Hub id is not known, so the card cannot name it. Give it with --base owner/model.")
    return found


def _without_paths(file: Path, base: str | None) -> Path | bytes:
    if file.name not in _MAY_NAME_PATHS:
        return file

    def cleaned(key: str, value: Any) -> Any:
        if key in ("base_model_name_or_path", "model") and base:
            return base
        if not isinstance(value, str) or len(value) < 2:
            return value
        return Path(value).name if Path(value).is_absolute() or value.startswith(("~", "./", "../")) else value

    return json.dumps({key: cleaned(key, value) for key, value in read_json(file).items()}, indent=2).encode()


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        validate_repo_id(repo)
        if huggingface_hub.get_token() is None:
            raise MacftError(f"Pushing to {repo} needs a Hub login, and there is no token. {_LOG_IN}")
        yield
    except errors.HFValidationError:
        raise MacftError(f"{repo} is not a repository name such as owner/name.") from None
    except _FAILURES as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise MacftError(
                f"The Hub refused access to {repo} ({status}). Check the owner's name. {_LOG_IN}"
            ) from None
        cause = first_line(error).replace(huggingface_hub.get_token() or "\0", "…")
        raise MacftError(
            f"The push to {repo} failed ({cause}). Nothing here has changed: check the connection, and try again."
        ) from None
