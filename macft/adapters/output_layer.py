"""Folds a change of units, such as a calibration's temperature, into the last layer of a head."""

import numpy as np

from macft.adapters.adapter import Tensors


def with_scaled_outputs(tensors: Tensors, output: str, scale: float | np.ndarray) -> Tensors:
    """Returns the tensors with those of the linear layer `output` changed, so that it gives `scale` times its outputs.

    `scale` is one number, or one for each output.
    """
    factors = np.asarray(scale, np.float32).reshape(-1)
    scaled = {f"{output}.weight": tensors[f"{output}.weight"] * factors[:, None]}
    if f"{output}.bias" in tensors:
        scaled[f"{output}.bias"] = tensors[f"{output}.bias"] * factors
    return tensors | scaled
