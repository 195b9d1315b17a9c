"""Stock mlx-lm's part in `benchmarks.quantized_exports`: scoring a quantized model, and its learned quantization.

python -m benchmarks.peers.mlx_lm_quantized score MODEL EXAMPLES OTHER_TEXT OUT
python -m benchmarks.peers.mlx_lm_quantized dwq TEACHER STUDENT EXAMPLES OUT

MLX's quantized matmul and its bfloat16 are very slow on Linux. So both compute with the dequantized values in float32.
"""

import sys
from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from mlx_lm.quant.dwq import dwq_quantize
from mlx_lm.utils import dequantize_model, load, save
from safetensors.numpy import load_file

# DWQ gets about as many tokens as macft calibrates on. Its default rate of 1e-6 is meant for 2,048 rows.
_DWQ_ROWS = 64
_DWQ_LEARNING_RATE = 1e-4
_DWQ_BATCH_SIZE = 4
_DWQ_MAX_LENGTH = 1025


def read_sequences(path: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the tokens and the loss mask of each of the examples that macft has saved."""
    arrays = load_file(path)
    return [(arrays["tokens"][start:end], arrays["trained"][start:end]) for start, end in pairwise(arrays["offsets"])]


def score(folder: str, examples: str, other_text: str, out: str) -> None:
    """Saves each example's summed loss, and the log-probabilities of all tokens at each position of the other text."""
    model, *_ = load(folder)
    model.set_dtype(mx.float32)
    model = dequantize_model(model)
    mx.eval(model.parameters())

    def log_probs(tokens: np.ndarray) -> np.ndarray:
        return np.array(nn.log_softmax(model(mx.array(tokens[None, :-1]))[0]))

    losses = []
    for tokens, loss_mask in read_sequences(examples):
        losses.append(-log_probs(tokens)[np.arange(len(tokens) - 1), tokens[1:]][loss_mask[1:]].sum())
    other = np.concatenate([log_probs(tokens) for tokens, _ in read_sequences(other_text)])
    np.savez(out, losses=np.array(losses), other_log_probs=other)


def dwq(teacher_folder: str, student_folder: str, examples: str, out: str) -> None:
    """Does what `mlx_lm.dwq --quantized-model` does, on local rows."""
    teacher, *_ = load(teacher_folder)
    student, tokenizer, config = load(student_folder, return_config=True)
    student.set_dtype(mx.float32)
    mx.quantized_matmul = _dequantized_matmul
    rows = [(tokens.tolist(), 0) for tokens, _ in read_sequences(examples)]
    dwq_quantize(
        student,
        lambda batch, *_, **__: teacher(batch),
        mlx.optimizers.Adam(learning_rate=_DWQ_LEARNING_RATE, bias_correction=True),
        train_data=rows[:_DWQ_ROWS],
        valid_data=rows[_DWQ_ROWS : _DWQ_ROWS + _DWQ_BATCH_SIZE],
        batch_size=_DWQ_BATCH_SIZE,
        max_seq_length=_DWQ_MAX_LENGTH,
        seed=0,
        dtype=mx.float32,
    )
    student.set_dtype(mx.bfloat16)
    save(out, student_folder, student, tokenizer, config)


def _dequantized_matmul(x: mx.array, words: mx.array, scales: mx.array, biases: mx.array, **settings: int) -> mx.array:
    """Stands in for `mx.quantized_matmul` with `transpose`, and has the same gradients."""
    ones = mx.ones(scales.shape)
    codes = mx.dequantize(words, ones, 0 * ones, group_size=settings["group_size"], bits=settings["bits"])
    groups = mx.stop_gradient(codes).reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
    return x @ groups.flatten(-2).T


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    {"score": score, "dwq": dwq}[command](*arguments)
