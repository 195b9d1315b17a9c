"""An exported model's logits, in the library that it is for."""

import numpy as np

from tests.support import oracle

TOKENS = np.arange(5, 16)


def logits_of(*model, **options):
    """Returns transformers' logits for `TOKENS`. The arguments are those of `oracle.stock_model`."""
    stock = oracle.stock_model(*model, **options)
    return oracle.stock_logits(stock, TOKENS).detach().numpy()


def in_mlx_lm(folder):
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.models.cache import make_prompt_cache

    model = load(str(folder))[0]
    logits = model(mx.array(TOKENS[None]), cache=make_prompt_cache(model))[0]
    return np.array(logits.astype(mx.float32))
