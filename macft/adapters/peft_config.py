"""Checking PEFT's adapter_config.json. A setting that macft does not know may change the model, and is refused."""

from pathlib import Path

from macft.errors import MacftError
from macft.json_types import JsonObject

_APPLIED_KEYS = {
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "init_lora_weights",
}
_KEYS_SHOWN_BY_THE_TENSORS = {
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "fan_in_fan_out",
    "ensure_weight_tying",
}
# Each of these counts only if `init_lora_weights` names it.
_INIT_KEYS = {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}
_KEYS_WITHOUT_EFFECT = {
    "lora_dropout",
    "inference_mode",
    "auto_mapping",
    "peft_version",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
    "merge_weights",
    "transformers_version",
    "_name_or_path",
    # Unsloth and ms-swift add these.
    "unsloth_fixed",
    "lora_dtype",
    "lorap_lr_ratio",
    "lorap_emb_lr",
}
_KNOWN_KEYS = _APPLIED_KEYS | _KEYS_SHOWN_BY_THE_TENSORS | _INIT_KEYS | _KEYS_WITHOUT_EFFECT
_UNSUPPORTED_FEATURES = {
    "lora_bias": "a bias on the LoRA matrices",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
}

_INITS_OF_THE_ADAPTER_ALONE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# After one of these, the saved matrices are wrong for the base as it is published.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_TASK_TYPES = (None, "CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION")
_OTHER_TASK_TYPES = {"QUESTION_ANS": "finding an answer's span"}

_MERGE_IT = "It may change the model. Merge the adapter with the tool that made it, and use the merged model."
# A file's keys and values are cut to these lengths in a message.
_MAX_KEY_LENGTH = 60
_MAX_VALUE_LENGTH = 40


def check_peft_config(folder: Path, config: JsonObject) -> None:
    """Raises unless macft gives the same model for this adapter as PEFT does."""
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise MacftError(f"{folder} is a {config['peft_type']} adapter. Only LoRA is supported.")

    task_type = config.get("task_type") or None
    if task_type not in _TASK_TYPES:
        purpose = _OTHER_TASK_TYPES.get(str(task_type), "another task")
        shown = str(task_type)[:_MAX_VALUE_LENGTH]
        raise MacftError(f"{folder} is an adapter for {purpose} ({shown}), which macft does not do.")

    init = str(config.get("init_lora_weights")).lower()
    if init.startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise MacftError(f"{folder} began with {init}, which changes the base. Have PEFT convert it to plain LoRA.")
    if init not in _INITS_OF_THE_ADAPTER_ALONE:
        shown = init[:_MAX_VALUE_LENGTH]
        raise MacftError(f"{folder} has init_lora_weights={shown}, which macft does not know. {_MERGE_IT}")

    for key, value in config.items():
        if not value:
            continue
        if key in _UNSUPPORTED_FEATURES:
            raise MacftError(f"{folder} uses {_UNSUPPORTED_FEATURES[key]} ({key}), which is not supported.")
        if key not in _KNOWN_KEYS:
            raise MacftError(f"{folder} sets {key[:_MAX_KEY_LENGTH]}, which macft does not know. {_MERGE_IT}")
