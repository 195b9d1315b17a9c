"""The blocks that macft times on a GPU are too large for a CPU's half precision."""

from macft.backends import autotune
from macft.backends.timing import Case
from macft.planning import rates


def shrink(patch):
    def small_case(rows, *lengths):
        return Case(min(rows, 4), *(min(length, 64) for length in lengths))

    patch(
        autotune, "_CONFIG", autotune._CONFIG | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    )
    for module in (autotune, rates):
        patch(module, "_SECONDS_FOR_A_CASE", 0)
        patch(module, "Case", small_case)
