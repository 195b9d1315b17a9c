"""Greedy answers to the same prompts, from macft and from each backend's own library, in fresh processes.

python -m benchmarks.generation DATA_FOLDER [machine.backend=mlx ...]
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.random_model import TOKENIZER
from macft.adapters.source import open_source
from macft.backends.choice import choose_device
from macft.backends.decoding.sampling import Sampling
from macft.backends.devices import Device
from macft.inference.session import InferenceSession
from macft.recipe import Machine
from macft.recipe_files import parse_overrides, source_settings

Answering = Callable[[list[list[int]], int], list[list[int]]]
"""From prompts and the most tokens to each answer's tokens, without the one that ends it."""


def with_macft(session: InferenceSession, _: Device) -> Answering:
    return lambda prompts, most: [answer.generated for answer in session.generate(prompts, Sampling(most))]


def with_transformers(session: InferenceSession, device: Device) -> Answering:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(session.source.model.name, dtype=device.dtype).to(device.name)
    stops = sorted(session.stop_tokens)

    def answer(prompts: list[list[int]], most: int) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=device.name)
        options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": stops, "pad_token_id": stops[0]}
        rows = model.generate(ids.clamp_min(0), attention_mask=ids >= 0, **options)[:, width:].tolist()
        return [[token for token in row if token not in stops] for row in rows]

    return answer


def with_mlx_lm(session: InferenceSession, device: Device) -> Answering:
    import mlx.core as mx
    import mlx_lm

    mx.set_default_device(getattr(mx, device.name))
    model, tokenizer = mlx_lm.load(session.source.model.name)
    model.set_dtype(getattr(mx, device.dtype))

    def answer(prompts: list[list[int]], most: int) -> list[list[int]]:
        if len(prompts) == 1:
            pieces = mlx_lm.stream_generate(model, tokenizer, prompts[0], max_tokens=most)
            return [[piece.token for piece in pieces if piece.token not in session.stop_tokens]]
        options = {"max_tokens": most, "completion_batch_size": len(prompts), "return_token_ids": True}
        return mlx_lm.batch_generate(model, tokenizer, prompts, **options).token_ids

    return answer


def timed(contender: Any, at_once: int, given: argparse.Namespace, machine: Machine) -> tuple[float, list[list[int]]]:
    """Tokens a second, with the prompts' time counted and their tokens not."""
    session = InferenceSession(open_source(given.model), machine, {})
    rows = json.loads((given.data / "alpaca_style" / "instruction-data.json").read_text())[: given.prompts]
    prompts = [session.prompt_tokens("\n\n".join(filter(None, (row["instruction"], row["input"])))) for row in rows]
    prompts = prompts[: given.singles] if at_once == 1 else prompts
    answer = contender(session, choose_device(machine))
    answer(prompts[: min(2, at_once)], 4)
    started = time.perf_counter()
    groups = (prompts[start : start + at_once] for start in range(0, len(prompts), at_once))
    answers = [own for group in groups for own in answer(group, given.max_tokens)]
    return sum(map(len, answers)) / (time.perf_counter() - started), answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--singles", type=int, default=64, help="how many of them are also answered one at a time")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_intermixed_args()
    machine = source_settings(parse_overrides(given.settings))[0]
    peer = with_mlx_lm if choose_device(machine).backend == "mlx" else with_transformers
    ways = [
        (contender, size) for size in (given.prompts, 1)[: 1 + bool(given.singles)] for contender in (with_macft, peer)
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rounds = [[pool.submit(timed, *way, given, machine).result() for way in ways] for _ in range(given.rounds)]
    print(
        "| Library | At once | Tokens/s | Range | macft's batch over it | Tokens | Same answers |\n"
        + "| --- " * 7
        + "|"
    )
    rates = [[rate for rate, _ in own] for own in zip(*rounds)]
    for (contender, size), own, (_, answers) in zip(ways, rates, rounds[0]):
        rate, same = statistics.median(own), sum(a == b for a, b in zip(answers, rounds[0][0][1]))
        cells = [contender.__name__.removeprefix("with_"), size, f"{rate:.1f}", f"{min(own):.1f} to {max(own):.1f}"]
        cells += [f"{statistics.median(rates[0]) / rate:.2f}", sum(map(len, answers)), f"{same} of {len(answers)}"]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
