"""Finding and differentiating the rows of the embedding and of the LM head that are trained for new tokens."""

from typing import NamedTuple

import numpy as np

from macft.backends.model import TargetScores
from macft.data.batching.objectives import Array, Framework, LogitScaling, SoftTargetLoss, TokenLoss


class RowMatches(NamedTuple):
    """Pairs the rows of a frozen table with the trained rows that replace them. Both are int64, (matches,)."""

    in_table: np.ndarray
    in_adapter: np.ndarray


def match_rows(table_tokens: np.ndarray, new_tokens: tuple[int, ...]) -> RowMatches:
    """Finds the new tokens in a table whose rows belong to `table_tokens`, (rows,)."""
    new_ids = np.array(new_tokens)
    in_table = np.flatnonzero(np.isin(table_tokens, new_ids))
    order = np.argsort(new_ids)
    in_adapter = order[np.searchsorted(new_ids, table_tokens[in_table], sorter=order)]
    return RowMatches(in_table.astype(np.int64), in_adapter.astype(np.int64))


def match_rows_in_slice(token_ids: range, new_tokens: tuple[int, ...]) -> RowMatches:
    """Finds the new tokens in a slice of the vocabulary."""
    new_ids = np.array(new_tokens, np.int64)
    in_adapter = np.flatnonzero((new_ids >= token_ids.start) & (new_ids < token_ids.stop))
    return RowMatches(new_ids[in_adapter] - token_ids.start, in_adapter)


def lm_head_row_grads(
    framework: Framework,
    scaling: LogitScaling,
    hidden: Array,
    raw_logits: Array,
    objective: TokenLoss,
    new_tokens: tuple[int, ...],
    scores: TargetScores,
    log_prob_grads: Array,
) -> Array:
    """Returns the loss's gradient w.r.t. the trained rows of the LM head, (new tokens, hidden_size).

    hidden: (positions, hidden_size), in float32.
    raw_logits: (positions, new tokens), the new tokens' logits before any scale or cap.
    log_prob_grads: (positions,), the loss's gradient w.r.t. each target's log-probability.
    """
    assert scores.logsumexp is not None
    xp = framework.xp
    cap = scaling.logit_cap
    logits = raw_logits * scaling.logit_scale
    if cap:
        logits = xp.tanh(logits / cap) * cap

    # A log-probability's gradient w.r.t. a logit is 1 - p for the target, and -p for any other token.
    for_others = -xp.exp(logits - scores.logsumexp[:, None])
    if isinstance(objective, SoftTargetLoss):
        logit_grads = _soft_target_shares(framework, logits, objective, new_tokens, scores) + for_others
    else:
        is_target = objective.targets[:, None] == np.array(new_tokens)
        for_target = -xp.expm1(scores.log_probs)[:, None]
        logit_grads = xp.where(framework.upload(is_target), for_target, for_others)
    if cap:
        logit_grads = logit_grads * (1 - xp.square(logits / cap))
    logit_grads = logit_grads * (log_prob_grads * scaling.logit_scale)[:, None]
    return logit_grads.T @ hidden


def _soft_target_shares(
    framework: Framework, logits: Array, objective: SoftTargetLoss, new_tokens: tuple[int, ...], scores: TargetScores
) -> Array:
    """Returns each new token's share of each soft target, in the shape of their `logits`: (positions, new tokens).

    The rest's share is divided among its tokens by the model's own softmax.
    """
    assert scores.rest_logsumexp is not None
    matches = match_rows(objective.targets.ravel(), new_tokens)
    positions, columns = np.unravel_index(matches.in_table, objective.targets.shape)
    is_named = np.zeros(logits.shape, bool)
    is_named[positions, matches.in_adapter] = True
    named_shares = np.zeros(logits.shape, np.float32)
    named_shares[positions, matches.in_adapter] = objective.target_probs[positions, columns]

    rest_probs = framework.upload(objective.target_probs[:, -1:])
    shares_of_rest = rest_probs * framework.xp.exp(logits - scores.rest_logsumexp[:, None])
    return framework.xp.where(framework.upload(is_named), framework.upload(named_shares), shares_of_rest)
