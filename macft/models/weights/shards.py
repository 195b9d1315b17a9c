"""Which of a folder's files are the model's weights. An earlier save may have left others, or its index."""

import re
from pathlib import Path

from macft.errors import MacftError, listing
from macft.files import read_json

SINGLE, INDEX, ANY = "model.safetensors", "model.safetensors.index.json", "model*.safetensors"
_SHARD = re.compile(r"model-(\d+)-of-(\d{1,5})\.safetensors")


def indexed_names(folder: Path) -> list[str]:
    homes = read_json(folder / INDEX).get("weight_map", {}) if (folder / INDEX).is_file() else {}
    return sorted({Path(name).name for name in homes.values()})


def weight_names(folder: Path) -> list[str]:
    """They may not all be there."""
    if (folder / SINGLE).is_file():  # As in transformers, it comes before any index.
        return [SINGLE]
    indexed, present = indexed_names(folder), sorted(path.name for path in folder.glob(ANY))
    if any((folder / name).is_file() for name in indexed):
        return sorted({name for known in indexed for name in _whole_set(known, present)})
    sets = sorted({tuple(_whole_set(name, present)) for name in present if _SHARD.fullmatch(name)})
    if len(sets) > 1:
        firsts = listing(names[0] for names in sets)
        raise MacftError(f"{folder} holds the weights of several saves, and no index of any: {firsts}. Keep one.")
    return list(sets[0]) if sets else present or indexed or [SINGLE]


def _whole_set(name: str, present: list[str]) -> list[str]:
    """All the shards that were saved with this one. Some savers count from 0, and then one name more is in use."""
    shard = _SHARD.fullmatch(name)
    if not shard:
        return [name]
    count = int(shard[2])
    names = [f"model-{number:0{len(shard[1])}}-of-{shard[2]}.safetensors" for number in range(count + 1)]
    return names[1:] if names[0] not in present else names if names[-1] in present else names[:-1]
