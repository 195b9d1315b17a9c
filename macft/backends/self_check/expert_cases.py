"""Small inputs for one projection of a layer's experts, with the results that NumPy computes from them in float64."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from macft.backends.self_check.cases import Arrays, MatmulCase, RandomInputs, matmul_case, small_update_case
from macft.models.weights.quantization import Weight, dequantize, joined

Form = Literal["quantized", "dense", "trained"]
"""How the layer holds its matrices. Those that are trained, as in full fine-tuning, have no LoRA."""

# A kernel cuts few rows into other tiles than many. In both cases, one expert has none and one has several tiles.
_FEW_ROWS = (1, 0, 37)
_MANY_ROWS = (131, 0, 20)
_OUT_FEATURES = 72
_IN_FEATURES = 128


@dataclass(frozen=True)
class ExpertsCase:
    experts: list[MatmulCase]
    """Each expert's matrices and its own rows."""
    form: Form = "quantized"

    @property
    def weight(self) -> Weight:
        """(experts, out_features, in_features)"""
        if self.form == "quantized":
            return joined([expert.weight for expert in self.experts], np.stack)
        return np.stack([dequantize(expert.weight) for expert in self.experts])

    def expected(self) -> Arrays:
        """Returns y and the gradient w.r.t. x, and then the gradients w.r.t. A and B, or w.r.t. the trained weight."""
        experts = self.experts
        if self.form == "trained":
            experts = [replace(expert, scale=0.0) for expert in experts]
        y, x_grad, a_grad, b_grad = zip(*(expert.expected() for expert in experts))
        parameter_grads = [np.stack(a_grad), np.stack(b_grad)]
        if self.form == "trained":
            parameter_grads = [np.stack([expert.grad.astype(float).T @ expert.x for expert in experts])]
        return [np.concatenate(y), np.concatenate(x_grad), *parameter_grads]


def experts_cases(inputs: RandomInputs) -> list[ExpertsCase]:
    def case(row_counts: tuple[int, ...], bits: int, mode: str = "affine", form: Form = "quantized") -> ExpertsCase:
        experts = []
        for count in row_counts:
            weight = inputs.quantized(_OUT_FEATURES, _IN_FEATURES, bits, mode)
            if mode == "nvfp4":
                weight = inputs.with_row_scales(weight)
            experts.append(matmul_case(inputs, weight, inputs.normal(count, _IN_FEATURES)))
        return ExpertsCase(experts, form)

    return [
        ExpertsCase([small_update_case(inputs) for _ in _FEW_ROWS]),
        case(_MANY_ROWS, 4),
        case(_FEW_ROWS, 8),
        case(_FEW_ROWS, 3),
        case(_MANY_ROWS, 4, "mxfp4"),
        case(_FEW_ROWS, 4, "nvfp4"),
        case(_MANY_ROWS, 8, "fp8"),
        case(_MANY_ROWS, 4, form="dense"),
        case(_FEW_ROWS, 4, form="trained"),
    ]
