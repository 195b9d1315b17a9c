"""Keeping the trackers' clients on this machine, and reading what they have stored."""

import json


def offline_tracker_variables(folder):
    """Returns the environment in which both clients send nothing, and write only in the folder."""
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    variables |= {"WANDB__DISABLE_STATS": "true", "WANDB__DISABLE_META": "true", "WANDB__DISABLE_MACHINE_INFO": "true"}
    variables |= dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(folder / "home"))
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    return variables | {"WANDB_DIR": str(folder)}


def offline_records(path):
    """Reads W&B's transaction log: a header of 7 bytes, and then LevelDB's log format, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    position = 7
    pieces = b""
    while position + 7 <= len(content):
        rest_of_block = -position % 32768
        if 0 < rest_of_block < 7:
            position += rest_of_block
            continue
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        is_last_piece = content[position + 6] in (1, 4)
        pieces += content[position + 7 : position + 7 + length]
        position += 7 + length
        if is_last_piece:
            yield Record.FromString(pieces)
            pieces = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
