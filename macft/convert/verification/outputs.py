"""Running a model on a few inputs with one block in memory at a time, so that an export of any size can be checked."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source
from macft.backends.choice import choose_device, load_model_runner
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.placement import place
from macft.backends.registry import any_backend_installed
from macft.backends.self_check.runner import self_checked
from macft.convert.calibration.run_rows import validation_examples
from macft.convert.verification.contents import SAMPLE_TEXTS
from macft.data.batching.batches import Batcher
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.images.record import is_image_key
from macft.models.embeddings import Embeddings
from macft.models.outputs import ModelOutput
from macft.models.tokenization.loading import has_tokenizer
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.notices import quiet
from macft.recipe import Machine
from macft.runtime.image_features import ImageEncoder

CHECKED_TOKENS = 64
"""The greatest length of an input on which an export is compared with its source."""

_NUM_INPUTS = 3
# A model with no tokenizer gets random token ids. The lowest ids are usually special tokens, and are left out.
_RANDOM_INPUT_TOKENS = 24
_FIRST_RANDOM_ID = 3
# The output head is read in chunks, since it can take gigabytes in float32.
_HEAD_ROWS_PER_CHUNK = 2048


def sample_inputs(source: Source) -> list[np.ndarray]:
    """Returns a few sequences of token ids: held-out rows if there are any, since the tuning shows most on those.

    Their images' placeholders are left out.
    """
    spec = source.model.spec
    length = min(CHECKED_TOKENS, spec.max_position_embeddings)
    with quiet(True):  # Any inputs will do here, so a damaged file needs no notice.
        examples = validation_examples(source)
    if examples:
        count = min(len(examples), _NUM_INPUTS)
        spans = [examples.spans(index)[0] for index in range(count)]
        return [examples.tokens[span][~is_image_key(examples.keys[span])][-length:] for span in spans]
    if not has_tokenizer(source.model.tokenizer_folder):
        shape = (_NUM_INPUTS, min(length, _RANDOM_INPUT_TOKENS))
        return list(np.random.default_rng(0).integers(_FIRST_RANDOM_ID, spec.vocab_size, shape))
    tokenizer = source.model.tokenizer
    opening_ids, _ = tokenizer.special_prefix_and_suffix  # Such as BOS.
    return [np.array(opening_ids + text_ids)[:length] for text_ids in tokenizer.encode(SAMPLE_TEXTS)]


def checking_device(weights: Weights, library_backend: str | None, machine: Machine) -> Device | None:
    """Returns the device to run the check on, or None if no backend is installed.

    `library_backend` is the backend of the library that the export is for.
    """
    if not any_backend_installed():
        return None
    # Only mlx-lm can tell whether it reads the tensors of an unverified family as they were written.
    involves_mlx_lm = weights.is_mlx or library_backend == "mlx"
    needs_mlx = involves_mlx_lm and not weights.spec.family.verified
    if needs_mlx and machine.backend != "mlx":
        machine = Machine(backend="mlx", memory=machine.memory)
    return self_checked(choose_device(machine.model_copy(update={"dtype": "float32"})), streams=True)


def model_outputs(
    weights: Weights,
    adapter: Adapter,
    sequences: Sequence[np.ndarray],
    device: Device,
    *,
    has_lm_head: bool = True,
    load_checks: bool = False,
) -> np.ndarray:
    """Runs a model on sequences of token ids. `load_checks` also tests that the backend computes it rightly.

    Returns (sequences, labels) logits for a classifier, (tokens, labels) for a tagger, (tokens, hidden_size) hidden
    states for a model with no head, and (tokens, vocab_size) logits for a language model.
    """
    is_pooled = adapter.output is ModelOutput.SEQUENCE_LOGITS
    examples = _as_examples(sequences, is_pooled=is_pooled, is_encoder=weights.spec.family.is_encoder)
    return _outputs(weights, adapter, examples, device, has_lm_head=has_lm_head, load_checks=load_checks)


def image_outputs(weights: Weights, adapter: Adapter, tokens: Tokens, device: Device) -> np.ndarray:
    """Does what `model_outputs` does, for the tokens in the loss mask of one sequence that has images."""
    if adapter.head:
        tokens = replace(tokens, loss_mask=bytearray(len(tokens.ids) - 1) + b"\1")
    builder = ExampleBuilder()
    builder.add(0, tokens)
    return _outputs(weights, adapter, builder.build(), device, has_lm_head=True, load_checks=False)


def _outputs(
    weights: Weights, adapter: Adapter, examples: Examples, device: Device, *, has_lm_head: bool, load_checks: bool
) -> np.ndarray:
    model_spec = weights.spec
    is_classifier = bool(adapter.head)
    with ExitStack() as stack:  # The tower leaves memory before the text model is loaded.
        image_features = None
        if examples.images:
            image_features = stack.enter_context(closing(ImageEncoder(weights, adapter, device)))
        batcher = Batcher(model_spec, shift=0, image_features=image_features)
        arranged = batcher.arrange(examples, range(len(examples)))
        batch = batcher.fill(arranged, Embeddings(weights), None)

    # Every block is streamed from disk, through one buffer.
    placement = replace(place(model_spec, device, model_spec.num_hidden_layers), buffers=1)
    load_spec = LoadSpec(weights, adapter, device, has_lm_head=False, placement=placement)
    with closing(load_model_runner(load_spec, checks=load_checks)) as model_runner:
        forward = model_runner.score if is_classifier else model_runner.hidden_states
        outputs = forward(batch)[: arranged.loss_position_count]
    if is_classifier or not has_lm_head:
        return outputs
    return np.hstack(list(logit_chunks(weights, outputs)))


def _as_examples(sequences: Sequence[np.ndarray], *, is_pooled: bool, is_encoder: bool) -> Examples:
    """Marks the positions whose outputs are wanted: the one that a classifier pools, or else all of them."""
    builder = ExampleBuilder()
    pooled_position = 0 if is_encoder else -1
    for index, token_ids in enumerate(sequences):
        loss_mask = np.full(len(token_ids), not is_pooled)
        loss_mask[pooled_position] = True
        builder.add(index, Tokens(token_ids.tolist(), bytearray(loss_mask.tobytes())))
    return builder.build()


def logit_chunks(weights: Weights, hidden: np.ndarray) -> Iterator[np.ndarray]:
    """Applies the output head on the host to (tokens, hidden_size), and yields (tokens, part of the vocabulary)."""
    spec = weights.spec
    bias = np.zeros(spec.vocab_size, np.float32)
    if "lm_head.bias" in weights:
        bias = as_float32(weights.weight("lm_head.bias"))
    for start in range(0, spec.vocab_size, _HEAD_ROWS_PER_CHUNK):
        rows = np.arange(start, min(start + _HEAD_ROWS_PER_CHUNK, spec.vocab_size))
        logits = hidden @ as_float32(weights.weight(f"{spec.lm_head}.weight", rows)).T + bias[rows]
        logits *= spec.logit_scale
        if spec.logit_cap:
            logits = np.tanh(logits / spec.logit_cap) * spec.logit_cap
        yield logits
