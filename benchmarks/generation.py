"""Times completions of the same prompts, from macft and from each backend's own library, in fresh processes.

The first table is for batches of greedy answers, and the second for one answer.

python -m benchmarks.generation DATA_FOLDER [machine.backend=mlx ...]
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import one_answer
from benchmarks.alpaca import alpaca_prompt, read_alpaca
from benchmarks.markdown import table_header, table_row
from benchmarks.one_answer import Comparison
from benchmarks.peers.on_mkl import differs_from_peers
from benchmarks.random_model import TOKENIZER
from macft.adapters.source import open_source
from macft.backends.choice import choose_device
from macft.backends.decoding.sampling import Sampling
from macft.backends.devices import Device
from macft.inference.generation.generator import generate_in_order
from macft.inference.session import InferenceSession
from macft.recipe import Machine
from macft.recipe_files import parse_overrides, source_settings

Generate = Callable[[list[list[int]], int], list[list[int]]]
"""Takes prompts and `max_tokens`, and returns each completion's tokens without the stop token."""

_ONE_PROMPT = "Write a long story about a lighthouse keeper."
_ONE_ANSWER_ROUNDS = 3


class Case(NamedTuple):
    """One row of the table."""

    library: str
    batch_size: int


class Timing(NamedTuple):
    """What one round of a case measured."""

    tokens_per_second: float
    """The prompts' time is counted, and their tokens are not."""
    completions: list[list[int]]


def load_macft(session: InferenceSession, _: Device) -> Generate:
    def generate(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        completions = (session.new_completion(prompt, Sampling(max_tokens)) for prompt in prompts)
        return [completion.generated for completion in generate_in_order(session.engine, completions)]

    return generate


def load_transformers(session: InferenceSession, device: Device) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(session.source.model.name, dtype=device.dtype).to(device.name)
    stop_tokens = sorted(session.stop_tokens)

    def generate(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        width = max(map(len, prompts))
        left_padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        input_ids = torch.tensor(left_padded, device=device.name)
        sequences = model.generate(
            input_ids.clamp_min(0),
            attention_mask=input_ids >= 0,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=stop_tokens,
            pad_token_id=stop_tokens[0],
        )
        rows = sequences[:, width:].tolist()
        return [[token for token in row if token not in stop_tokens] for row in rows]

    return generate


def load_mlx_lm(session: InferenceSession, device: Device) -> Generate:
    import mlx.core as mx
    import mlx_lm

    mx.set_default_device(getattr(mx, device.name))
    model, tokenizer = mlx_lm.load(session.source.model.name)
    model.set_dtype(getattr(mx, device.dtype))

    def generate(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        if len(prompts) == 1:
            responses = mlx_lm.stream_generate(model, tokenizer, prompts[0], max_tokens=max_tokens)
            return [[response.token for response in responses if response.token not in session.stop_tokens]]
        response = mlx_lm.batch_generate(
            model, tokenizer, prompts, max_tokens=max_tokens, completion_batch_size=len(prompts), return_token_ids=True
        )
        return response.token_ids

    return generate


_LOADERS: dict[str, Callable[[InferenceSession, Device], Generate]] = {
    "macft": load_macft,
    "transformers": load_transformers,
    "mlx_lm": load_mlx_lm,
}


def measure(case: Case, arguments: argparse.Namespace, machine: Machine) -> Timing:
    """Loads the case's library, warms it up, and times its completions of the prompts."""
    session = InferenceSession(open_source(arguments.model), machine, {})
    rows = read_alpaca(arguments.data)[: arguments.prompts]
    prompts = [session.read_prompt(alpaca_prompt(row)).ids for row in rows]
    batch_size = case.batch_size
    if batch_size == 1:
        prompts = prompts[: arguments.singles]
    batches = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]

    generate = _LOADERS[case.library](session, choose_device(machine))
    warmup_prompts = prompts[: min(2, batch_size)]
    generate(warmup_prompts, 4)

    completions = []
    started = time.perf_counter()
    for batch in batches:
        completions += generate(batch, arguments.max_tokens)
    seconds = time.perf_counter() - started
    return Timing(sum(map(len, completions)) / seconds, completions)


def measure_one_answer(peer: str, arguments: argparse.Namespace, machine: Machine, on_mkl: bool) -> Comparison:
    """Times one greedy answer that repeats nothing."""
    session = InferenceSession(open_source(arguments.model), machine, {})
    prompts = [session.read_prompt(_ONE_PROMPT).ids]
    device = choose_device(machine)
    ours = load_macft(session, device)
    theirs = _LOADERS[peer](session, device)
    return one_answer.without_repeats(
        lambda: ours(prompts, arguments.max_tokens)[0],
        lambda: theirs(prompts, arguments.max_tokens)[0],
        on_mkl,
        _ONE_ANSWER_ROUNDS,
    )


def one_answer_cases(peer: str, arguments: argparse.Namespace, machine: Machine) -> dict[str, Callable[[], Comparison]]:
    """Returns what measures each row of the second table, by its title."""
    greedy = partial(measure_one_answer, peer, arguments, machine)
    cases: dict[str, Callable[[], Comparison]] = {"Greedy, with nothing repeated": partial(greedy, on_mkl=False)}
    if differs_from_peers(choose_device(machine)):
        cases["The same, with both on MKL"] = partial(greedy, on_mkl=True)
    if peer == "mlx_lm" and sys.platform == "linux":
        narrow = partial(one_answer.sampled_from_narrow_layers, rounds=_ONE_ANSWER_ROUNDS)
        cases["Sampled, with an adapter, from 24 narrow layers on the simulated Mac"] = partial(narrow, False)
        cases["The same, with each `mx.fast` call as one kernel"] = partial(narrow, True)
    return cases


def print_one_answer(title: str, comparison: Comparison) -> None:
    ratios = comparison.ratios
    row = table_row(
        title,
        f"{comparison.macft:.1f}",
        f"{comparison.peer:.1f}",
        f"{statistics.median(ratios):.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        {True: "Yes", False: "No", None: ""}[comparison.is_same_answer],
    )
    print(row, flush=True)


def print_table(cases: list[Case], timings_by_case: list[list[Timing]]) -> None:
    """Prints a row for each case. Each is compared with the first, which is macft's batch."""
    print(table_header("Library", "At once", "Tokens/s", "Range", "macft's batch over it", "Tokens", "Same answers"))
    macft_timings = timings_by_case[0]
    macft_rate = statistics.median(timing.tokens_per_second for timing in macft_timings)
    macft_completions = macft_timings[0].completions
    for case, timings in zip(cases, timings_by_case):
        rates = [timing.tokens_per_second for timing in timings]
        rate = statistics.median(rates)
        completions = timings[0].completions
        same_count = sum(completion == expected for completion, expected in zip(completions, macft_completions))
        row = table_row(
            case.library,
            case.batch_size,
            f"{rate:.1f}",
            f"{min(rates):.1f} to {max(rates):.1f}",
            f"{macft_rate / rate:.2f}",
            sum(map(len, completions)),
            f"{same_count} of {len(completions)}",
        )
        print(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--singles", type=int, default=64, help="how many of them are also answered one at a time")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=("batches", "one-answer"), help="print only this table")
    arguments = parser.parse_intermixed_args()
    machine, _ = source_settings(parse_overrides(arguments.settings))

    peer = "mlx_lm" if choose_device(machine).backend == "mlx" else "transformers"
    cases = [Case("macft", arguments.prompts), Case(peer, arguments.prompts)]
    if arguments.singles:
        cases += [Case("macft", 1), Case(peer, 1)]

    timings_by_case: list[list[Timing]] = [[] for _ in cases]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        if arguments.only != "one-answer":
            for _ in range(arguments.rounds):
                for case, timings in zip(cases, timings_by_case):
                    timings.append(fresh_process.submit(measure, case, arguments, machine).result())
            print_table(cases, timings_by_case)
            print()
        if arguments.only != "batches":
            print(table_header("One answer", "macft, tokens/s", peer, "Speed-up", "Range", "Same answer"))
            for title, measure_case in one_answer_cases(peer, arguments, machine).items():
                print_one_answer(title, fresh_process.submit(measure_case).result())


if __name__ == "__main__":
    main()
