"""Checking that transformers runs a model in the way that macft counts on."""

import torch
from torch import nn

from macft.backends.refusals import LOGITS_ATOL, LOGITS_RTOL, UNKNOWN_LOGIT_SCALING
from macft.backends.torch import losses
from macft.backends.torch.model import TorchModel
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import LogitScaling


def find_incompatibility(model: TorchModel, batch: MicroBatch) -> str | None:
    """Runs the batch, and describes the first assumption that fails. `call_check.py` watches inside each block."""
    device_batch = model.upload_batch(batch)
    hidden = model.forward(device_batch).float()
    if model.call_check.unchecked:
        return "transformers does not call each of its blocks"
    if model.language_model is None:  # A verified family's head is macft's own, whatever transformers' does.
        return None

    # With the head's matrix taken out, transformers' logits are just its scaling of the hidden states.
    head = nn.Identity()
    model.language_model.set_output_embeddings(head)
    head.weight = device_batch.embedding_rows[0]  # Some models ask for its dtype.
    logits = model.forward(device_batch, through=model.language_model).float()
    expected = losses.scale_and_cap_(LogitScaling.of(model.spec), hidden)
    if not torch.allclose(logits, expected, LOGITS_RTOL, LOGITS_ATOL):
        return UNKNOWN_LOGIT_SCALING
    return None
