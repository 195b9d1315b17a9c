"""The blocks that macft times on a GPU are too large for a CPU's half precision."""

from macft.backends import autotune
from macft.backends.timing import TimedBatch
from macft.planning import rates


def shrink(patch):
    def small_case(rows, *lengths):
        return TimedBatch(min(rows, 4), *(min(length, 64) for length in lengths))

    patch(
        autotune, "_CONFIG", autotune._CONFIG | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    )
    for module in (autotune, rates):
        patch(module, "_SECONDS_PER_BATCH", 0)
        patch(module, "TimedBatch", small_case)
