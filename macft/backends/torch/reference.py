"""Running an export in plain transformers and PEFT, with none of macft's layers, to check that it loads and agrees."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import (
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.utils import logging

from macft.backends.torch.threads import sharing_cores
from macft.data.examples import Tokens
from macft.files import read_json
from macft.models.outputs import ModelOutput

# The argument that marks an image's tokens, where it has not the usual name.
_IMAGE_MASK_NAMES = {"gemma3": "token_type_ids"}


def transformers_outputs(
    base: Path,
    adapter: Path | None,
    output: ModelOutput,
    labels: list[str] | None,
    sequences: Sequence[np.ndarray],
    vocab_size: int,
) -> np.ndarray:
    """Returns the logits of all sequences, or their last hidden states if the model has no head."""
    field = "last_hidden_state" if output is ModelOutput.POOLED_STATE else "logits"
    with _stock_model(base, adapter, output, labels, vocab_size) as model:
        results = [model(input_ids=torch.tensor([token_ids.tolist()]))[field] for token_ids in sequences]
    return torch.cat([result.flatten(0, -2) for result in results]).numpy()


def transformers_image_logits(
    base: Path, adapter: Path | None, labels: list[str] | None, tokens: Tokens, vocab_size: int
) -> np.ndarray:
    """Returns the logits of a sequence with one image: (tokens, vocab_size), or (1, labels) for a classifier."""
    (image,) = tokens.images
    output = ModelOutput.SEQUENCE_LOGITS if labels else ModelOutput.LOG_PROBS
    with _stock_model(base, adapter, output, labels, vocab_size) as model:
        inputs = {name: torch.tensor(values) for name, values in image.pixel_inputs().items()}
        inputs["input_ids"] = torch.tensor([tokens.ids])
        is_image = (inputs["input_ids"] == model.config.image_token_id).long()
        inputs[_IMAGE_MASK_NAMES.get(model.config.model_type, "mm_token_type_ids")] = is_image
        return model(**inputs).logits.flatten(0, -2).numpy()


@contextmanager
def _stock_model(
    base: Path, adapter: Path | None, output: ModelOutput, labels: list[str] | None, vocab_size: int
) -> Iterator[PreTrainedModel]:
    """Yields the model on the CPU, in a block that takes no gradients and leaves torch's random state alone."""
    with (
        _quiet_transformers(),
        sharing_cores(),
        torch.device("cpu"),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        model = _load_base(base, output, labels, has_adapter=adapter is not None)
        if adapter:
            from peft import PeftModel

            if vocab_size != model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
            model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
        yield model.eval()


def _load_base(folder: Path, output: ModelOutput, labels: list[str] | None, *, has_adapter: bool) -> PreTrainedModel:
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_safetensors": True}
    if labels and has_adapter:  # The adapter brings the head, so any head that the base has may differ in size.
        options |= {"num_labels": len(labels), "ignore_mismatched_sizes": True}
    auto_model = getattr(transformers, output.names.auto_model)
    if output.has_lm_head and "text_config" in read_json(folder / "config.json"):
        auto_model = AutoModelForImageTextToText
    return auto_model.from_pretrained(folder, **options)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
