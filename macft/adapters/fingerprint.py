"""Tells a model with its adapter from any other, so that what it has written is carried on only by the same one."""

import json

from macft.adapters.source import Source
from macft.checksums import checksum, file_checksum
from macft.models.identity import base_record


def source_fingerprint(source: Source) -> str:
    """Hashes all that decides a source's outputs, wherever its files lie. It may download the weights."""
    base = base_record(source.model.as_published.weights())
    adapter_files = [path for path in source.files if path.parent == source.folder and path.stem.startswith("adapter")]
    adapter_checksums = sorted(set(map(file_checksum, adapter_files)))
    stop_tokens = sorted(source.model.tokenizer.model_stops)
    description = json.dumps([base, source.bits, adapter_checksums, stop_tokens], sort_keys=True)
    return checksum(description.encode())
