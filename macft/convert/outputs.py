"""A model's outputs on a few inputs, with one block in memory at a time. So an export of any size can be checked."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from macft.adapters.adapter import Adapter
from macft.backends.choice import choose_device, is_installed, load_model_runner
from macft.backends.devices import Device
from macft.backends.model_runner import LoadSpec
from macft.backends.placement import place
from macft.backends.self_check.verdict import prove
from macft.data.batching.batches import Batcher
from macft.data.examples import ExampleBuilder, Tokens
from macft.models.embeddings import Embeddings
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.recipe import Machine

_VOCABULARY_AT_ONCE = 8192


def checking_device(weights: Weights, library_backend: str | None) -> Device | None:
    """None if no backend is installed. `library_backend` is that of the library which the export is for."""
    if not any(map(is_installed, ("mlx", "torch"))):
        return None
    # Only mlx-lm can tell whether it reads an unverified model's tensors as they were written.
    needs_mlx = not weights.architecture.family.verified and (weights.is_mlx or library_backend == "mlx")
    return prove(choose_device(Machine(backend="mlx" if needs_mlx else "auto", dtype="float32")), streams=True)


def outputs(
    weights: Weights, adapter: Adapter, sequences: Sequence[np.ndarray], device: Device, *, checks: bool = False
) -> np.ndarray:
    """A classifier's logits for each sequence. Or for each token its logits, or a bare encoder's hidden state."""
    architecture, builder = weights.architecture, ExampleBuilder()
    for number, tokens in enumerate(sequences):
        marks = np.full(len(tokens), not adapter.head)
        marks[0 if architecture.family.is_encoder else -1] = True
        builder.add(number, Tokens(tokens.tolist(), bytearray(marks.tobytes())))
    batcher = Batcher(architecture, 0)
    arranged = batcher.arrange(builder.build(), range(len(sequences)))
    batch = batcher.fill(arranged, Embeddings(weights), None)
    placement = replace(place(architecture, device, architecture.num_layers), buffers=1)
    with closing(
        load_model_runner(LoadSpec(weights, adapter, device, False, placement=placement), checks=checks)
    ) as backend:
        found = (backend.score if adapter.head else backend.hidden)(batch)[: arranged.loss_position_count]
    return found if adapter.head or architecture.family.is_encoder else _logits(weights, found)


def _logits(weights: Weights, hidden: np.ndarray) -> np.ndarray:
    architecture = weights.architecture
    slices = np.split(
        np.arange(architecture.vocab_size), range(_VOCABULARY_AT_ONCE, architecture.vocab_size, _VOCABULARY_AT_ONCE)
    )
    logits = np.hstack(
        [hidden @ as_float32(weights.weight(f"{architecture.lm_head}.weight", rows)).T for rows in slices]
    )
    logits += as_float32(weights.weight("lm_head.bias")) if "lm_head.bias" in weights else 0
    logits *= architecture.logit_scale
    return np.tanh(logits / cap) * cap if (cap := architecture.logit_cap) else logits
