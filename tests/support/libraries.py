"""An exported model's logits, in the library that it is for."""

import numpy as np

from tests.support import oracle

TOKENS = np.arange(5, 16)


def logits_of(*model, **options):
    return oracle.stock_logits(oracle.stock_model(*model, **options), TOKENS).detach().numpy()


def in_mlx_lm(folder):
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.models.cache import make_prompt_cache

    model = load(str(folder))[0]
    return np.array(model(mx.array(TOKENS[None]), cache=make_prompt_cache(model))[0].astype(mx.float32))
