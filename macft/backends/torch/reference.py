"""An export as plain transformers and PEFT run it, with nothing of macft's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification
from transformers.utils import logging

from macft.files import read_json


def outputs(
    base: Path, adapter: Path | None, labels: list[str] | None, sequences: Sequence[np.ndarray], vocab_size: int
) -> np.ndarray:
    is_wrapped = "text_config" in read_json(base / "config.json")
    language_model = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    loader = AutoModelForSequenceClassification if labels else language_model
    head = {"num_labels": len(labels), "ignore_mismatched_sizes": True} if labels and adapter else {}
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
            model = loader.from_pretrained(
                base, dtype=torch.float32, attn_implementation="eager", use_safetensors=True, **head
            )
            if adapter:
                from peft import PeftModel

                if vocab_size != model.get_input_embeddings().num_embeddings:
                    model.resize_token_embeddings(vocab_size, mean_resizing=False)
                model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
            found = [model.eval()(input_ids=torch.tensor([tokens.tolist()])).logits for tokens in sequences]
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    return torch.cat([logits.flatten(0, -2) for logits in found]).numpy()
