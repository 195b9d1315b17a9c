"""A pipeline of model runners in one process."""

from contextlib import ExitStack

from macft.adapters import expert_lora
from macft.backends.runtime_config import RuntimeConfig
from tests.support import oracle

MICRO_BATCH_TOKENS = 48


def staged_gradient(source, machine, task, examples, stages, bits=None, **runtime):
    """Runs all micro-batches as one group, through a pipeline of model runners that each have some of the blocks."""
    with ExitStack() as stack:
        ranks = [stack.enter_context(oracle.Harness(source, machine, bits, **stage)) for stage in stages]
        batcher = ranks[0].batcher(task.shift)
        step = list(range(len(examples)))
        batches = []
        for indices in batcher.split(examples, step, MICRO_BATCH_TOKENS):
            arranged = batcher.arrange(examples, indices)
            objective = task.objective(examples, indices, step, len(arranged.loss_positions))
            batches.append(batcher.fill(arranged, ranks[0].embeddings, objective))
        assert len(batches) > 1
        tapes = []
        boundary_activations = None
        grads = None
        for rank in ranks:
            rank.model_runner.configure(RuntimeConfig(**runtime))
            tapes.append(rank.model_runner.forward(batches, boundary_activations, "train"))
            if rank is not ranks[-1]:
                boundary_activations = rank.model_runner.boundary_activations(tapes[-1])
        for rank in reversed(ranks):
            grads = rank.model_runner.backward(tapes.pop(), grads, 1.0)
        gradient = {name: value for rank in ranks for name, value in rank.model_runner.state_dict("gradient").items()}
        return float(ranks[-1].model_runner.loss_totals()["loss"]), expert_lora.to_peft(gradient)
