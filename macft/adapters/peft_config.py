"""The settings in PEFT's adapter_config.json. One that macft does not know may change the model, and is refused."""

from pathlib import Path
from typing import Any

from macft.errors import MacftError

_APPLIED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern"),
    *("alpha_pattern", "use_rslora", "use_dora", "modules_to_save", "trainable_token_indices", "target_parameters"),
    "init_lora_weights",
}
_SHOWN_BY_THE_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    "ensure_weight_tying",
}
# Each of the first five counts only if `init_lora_weights` names it.
_WITHOUT_EFFECT = {
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("lora_dropout", "inference_mode", "auto_mapping", "peft_version", "runtime_config", "megatron_core"),
    *("qalora_group_size", "merge_weights", "transformers_version", "_name_or_path"),
    *("unsloth_fixed", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # From Unsloth and ms-swift.
}
_FEATURES = {
    "lora_bias": "a bias on the LoRA matrices",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
}
_INITS_OF_THE_ADAPTER_ALONE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# The saved matrices are then wrong for the base as published.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_TASKS = (None, "CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION")
_OTHER_TASKS = {"TOKEN_CLS": "tagging each word", "QUESTION_ANS": "finding an answer's span"}
_MERGE_IT = "It may change the model. Merge the adapter with the tool that made it, and use the merged model."


def check_peft_config(folder: Path, config: dict[str, Any]) -> None:
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise MacftError(f"{folder} is a {config['peft_type']} adapter. Only LoRA is supported.")
    if (task := config.get("task_type") or None) not in _TASKS:
        purpose = _OTHER_TASKS.get(str(task), "another task")
        raise MacftError(f"{folder} is an adapter for {purpose} ({str(task)[:40]}), which macft does not do.")
    start = str(config.get("init_lora_weights")).lower()
    if start.startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise MacftError(f"{folder} began with {start}, which changes the base. Have PEFT convert it to plain LoRA.")
    if start not in _INITS_OF_THE_ADAPTER_ALONE:
        raise MacftError(f"{folder} has init_lora_weights={start[:40]}, which macft does not know. {_MERGE_IT}")
    for key, value in config.items():
        if value and key in _FEATURES:
            raise MacftError(f"{folder} uses {_FEATURES[key]} ({key}), which is not supported.")
        if value and key not in _APPLIED | _SHOWN_BY_THE_TENSORS | _WITHOUT_EFFECT:
            raise MacftError(f"{folder} sets {key[:60]}, which macft does not know. {_MERGE_IT}")
