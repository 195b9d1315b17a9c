"""Choosing which of a folder's files are the model's weights. An earlier save may have left others, or its index."""

import re
from pathlib import Path

from macft.errors import MacftError, listing
from macft.files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ANY_WEIGHT_FILE = "model*.safetensors"
_SHARD = re.compile(r"model-(?P<number>\d+)-of-(?P<count>\d{1,5})\.safetensors")


def indexed_names(folder: Path) -> list[str]:
    """Returns the names of the files that the folder's index lists, if it has one."""
    if not (folder / INDEX_FILE).is_file():
        return []
    weight_map = read_json(folder / INDEX_FILE).get("weight_map", {})
    return sorted({Path(name).name for name in weight_map.values()})


def weight_names(folder: Path) -> list[str]:
    """Returns the names of the files that make up the model's weights. They may not all be there."""
    if (folder / SINGLE_FILE).is_file():  # As in transformers, it comes before any index.
        return [SINGLE_FILE]
    indexed = indexed_names(folder)
    present = sorted(path.name for path in folder.glob(ANY_WEIGHT_FILE))
    if any((folder / name).is_file() for name in indexed):
        names: set[str] = set()
        for name in indexed:
            names.update(_saved_together(name, present))
        return sorted(names)

    saves = sorted({_saved_together(name, present) for name in present if _SHARD.fullmatch(name)})
    if len(saves) > 1:
        first_shards = listing(shards[0] for shards in saves)
        raise MacftError(f"{folder} holds the weights of several saves, and no index of any: {first_shards}. Keep one.")
    if saves:
        return list(saves[0])
    return present or indexed or [SINGLE_FILE]


def _saved_together(name: str, present: list[str]) -> tuple[str, ...]:
    """Returns the names of all the shards that were saved with this file."""
    shard = _SHARD.fullmatch(name)
    if not shard:
        return (name,)
    digits = len(shard["number"])
    count = shard["count"]
    names = tuple(f"model-{number:0{digits}}-of-{count}.safetensors" for number in range(int(count) + 1))
    if names[0] not in present:
        return names[1:]
    # Some savers count from 0. Their last shard then has the number of the count, or one less.
    if names[-1] in present:
        return names
    return names[:-1]
