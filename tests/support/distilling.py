"""Distillation's loss in plain torch, from whole logits in float64."""

import torch

from tests.support.oracle import stock_logits


def stock_log_probs(model, examples):
    """Returns the model's whole distribution at each loss position: (positions, vocab_size)."""
    by_example = []
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        logits = stock_logits(model, examples.tokens[span])[:-1]
        by_example.append(logits[torch.tensor(examples.loss_mask[span][1:])])
    return torch.cat(by_example).double().log_softmax(-1)


def class_log_probs(log_probs, tokens):
    """Returns the log-probabilities of `tokens`, (positions, count), and last that of all the others together."""
    rest = log_probs.scatter(1, tokens, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([log_probs.gather(1, tokens), rest], 1)


def stock_kl(log_probs, teacher):
    """Returns each position's KL divergence from a teacher's `TopTokens`: (positions,)."""
    student = class_log_probs(log_probs, torch.tensor(teacher.tokens).long())
    target = torch.tensor(teacher.log_probs).double()
    return torch.nn.functional.kl_div(student, target, reduction="none", log_target=True).sum(1)
