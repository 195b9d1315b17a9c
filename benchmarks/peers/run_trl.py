"""TRL plus PEFT, with bitsandbytes for quantized weights."""

import peft
import torch
import transformers

from benchmarks.peers import hf_training
from benchmarks.peers.clock import Clock


def main() -> None:
    clock = Clock()
    recipe, labels = clock.recipe, clock.job["label_count"]
    dtype = getattr(torch, recipe["machine.dtype"])
    options = {"dtype": dtype, "device_map": recipe["machine.device"], "attn_implementation": "sdpa"}
    if recipe["quantize"] != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=clock.is_lean,
        )
    loader = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(clock.job["model"], **options, **{"num_labels": labels} if labels else {})
    model.config.use_cache = False
    lora = peft.LoraConfig(
        r=recipe["lora.rank"],
        lora_alpha=recipe["lora.alpha"],
        target_modules=hf_training.TARGETS,
        task_type="SEQ_CLS" if labels else "CAUSAL_LM",
    )
    on_cuda = recipe["machine.device"].startswith("cuda")
    tokenizer = transformers.AutoTokenizer.from_pretrained(clock.job["model"])
    # Without FlashAttention, dropping the padding costs a mask over the whole step, which only short rows repay.
    is_short = max(step["tokens"] for step in clock.job["steps"]) < 1024
    packs = is_short and not on_cuda and not clock.job["mixes_rows"]  # A convolution cannot keep packed rows apart.
    own = {"padding_free": packs, "activation_offloading": clock.is_lean and on_cuda}
    hf_training.train(clock, peft.get_peft_model(model, lora), tokenizer, **own)


if __name__ == "__main__":
    main()
