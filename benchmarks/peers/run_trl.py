"""Trains a job with TRL and PEFT, and with bitsandbytes if the weights are quantized."""

import peft
import torch
import transformers

from benchmarks.peers import hf_training
from benchmarks.peers.clock import Clock

# Without FlashAttention, dropping the padding costs a mask over the whole step, which only short steps repay.
_SHORT_STEP_TOKENS = 1024


def main() -> None:
    clock = Clock()
    job = clock.job
    recipe = clock.recipe
    dtype = getattr(torch, recipe["machine.dtype"])
    options = {"dtype": dtype, "device_map": recipe["machine.device"], "attn_implementation": "sdpa"}
    if recipe["quantize"] != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=clock.is_lean,
        )
    if job["label_count"]:
        auto_class = transformers.AutoModelForSequenceClassification
        task_type = "SEQ_CLS"
        options["num_labels"] = job["label_count"]
    else:
        auto_class = transformers.AutoModelForCausalLM
        task_type = "CAUSAL_LM"
    model = auto_class.from_pretrained(job["model"], **options)
    model.config.use_cache = False
    lora = peft.LoraConfig(
        r=recipe["lora.rank"],
        lora_alpha=recipe["lora.alpha"],
        target_modules=hf_training.TARGET_MODULES,
        task_type=task_type,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])

    on_cuda = recipe["machine.device"].startswith("cuda")
    is_short = max(step["tokens"] for step in job["steps"]) < _SHORT_STEP_TOKENS
    can_pack = not job["mixes_rows"]  # A convolution cannot keep packed rows apart.
    hf_training.train(
        clock,
        peft.get_peft_model(model, lora),
        tokenizer,
        padding_free=is_short and can_pack and not on_cuda,
        activation_offloading=clock.is_lean and on_cuda,
    )


if __name__ == "__main__":
    main()
