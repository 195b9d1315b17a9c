"""Measures GRPO's step time and peak memory on the CPU in float32, from macft and from TRL, in fresh processes.

python -m benchmarks.rewards DATA_FOLDER
"""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.alpaca import read_alpaca
from benchmarks.markdown import table_header, table_row
from benchmarks.peers.clock import peak_resident_bytes
from benchmarks.random_model import TOKENIZER
from macft.json_types import JsonObject

PROMPT_TOKENS = 256
COMPLETION_TOKENS = 64
GROUP_SIZE = 8
LORA_RANK = 16
LEARNING_RATE = 1e-5
_ROWS_OF_TEXT = 400

Chat = list[dict[str, str]]


class Step(NamedTuple):
    """What is recorded at the end of a step."""

    end_time: float
    completion_tokens: float
    """The mean over the step's completions."""


class Measurement(NamedTuple):
    """One library's figures. The means leave out the first step."""

    seconds_per_step: float
    completion_tokens: float
    peak_gib: float


Train = Callable[[str, list[Chat], int, str], list[Step]]
"""Takes a model, prompts, the batch size and a scratch folder, and trains for one epoch."""


def reward(completion: str, *_: object) -> float:
    """Returns a hash of the text. It differs within every group, so that no backward pass is spared."""
    return zlib.crc32(completion.encode()) / 2**32


def make_prompts(data: Path, model: str, count: int) -> list[Chat]:
    """Returns prompts of `PROMPT_TOKENS` tokens. Each asks for far more than a completion may hold."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def essay_prompt(passage: list[int]) -> Chat:
        request = "Write a long and detailed essay about all of the above."
        return [{"role": "user", "content": f"{tokenizer.decode(passage)}\n\n{request}"}]

    rows = read_alpaca(data)[:_ROWS_OF_TEXT]
    tokens = tokenizer.encode(" ".join(row["output"] for row in rows))
    empty_prompt = tokenizer.apply_chat_template(essay_prompt([]), add_generation_prompt=True)
    passage_length = PROMPT_TOKENS - len(empty_prompt["input_ids"])
    prompts = []
    for number in range(count):
        start = number * passage_length
        prompts.append(essay_prompt(tokens[start : start + passage_length]))
    return prompts


def train_with_macft(model: str, prompts: list[Chat], batch_size: int, folder: str) -> list[Step]:
    import macft

    steps = []

    def record(metrics: JsonObject) -> None:
        steps.append(Step(time.perf_counter(), metrics["answer_tokens"]))
        if len(steps) * batch_size == len(prompts):
            raise StopIteration  # The report is no part of a step.

    recipe = {
        "model": model,
        "task": "grpo",
        "reward": f"{__file__}:reward",
        "output": f"{folder}/run",
        "data": {"train": [{"messages": prompt} for prompt in prompts], "valid": "none"},
        "lora": {"rank": LORA_RANK},
        "train": {
            "epochs": 1,
            "batch_size": batch_size,
            "group_size": GROUP_SIZE,
            "max_new_tokens": COMPLETION_TOKENS,
            "learning_rate": LEARNING_RATE,
        },
        "machine": {"backend": "torch", "device": "cpu"},
    }
    with contextlib.suppress(StopIteration):
        macft.train(recipe, callback=record)
    return steps


def train_with_trl(model: str, prompts: list[Chat], batch_size: int, folder: str) -> list[Step]:
    import datasets
    import peft
    import transformers
    import trl

    steps = []

    class Record(transformers.TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            if "completions/mean_length" in logs:
                steps.append(Step(time.perf_counter(), logs["completions/mean_length"]))

    def rewards(completions: list[Chat], **_: object) -> list[float]:
        return [reward(chat[0]["content"]) for chat in completions]

    config = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        num_train_epochs=1,
        logging_steps=1,
        per_device_train_batch_size=batch_size * GROUP_SIZE,
        num_generations=GROUP_SIZE,
        learning_rate=LEARNING_RATE,
        max_completion_length=COMPLETION_TOKENS,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear")
    dataset = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    trainer = trl.GRPOTrainer(model, rewards, config, dataset, peft_config=lora, callbacks=[Record()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return steps


def measure(train: Train, model: str, prompts: list[Chat], batch_size: int) -> Measurement:
    """Trains with one library. The peak is the whole process's, so each call needs a fresh one."""
    with tempfile.TemporaryDirectory() as folder:
        first_step, *timed_steps = train(model, prompts, batch_size, folder)
    peak_bytes = peak_resident_bytes(resource.getrusage(resource.RUSAGE_SELF))
    seconds = timed_steps[-1].end_time - first_step.end_time
    return Measurement(
        seconds_per_step=seconds / len(timed_steps),
        completion_tokens=statistics.fmean(step.completion_tokens for step in timed_steps),
        peak_gib=peak_bytes / 2**30,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--batch-size", type=int, default=1, help="prompts in a step")
    arguments = parser.parse_args()

    prompt_count = (arguments.steps + 1) * arguments.batch_size
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        prompts = fresh_process.submit(make_prompts, arguments.data, arguments.model, prompt_count).result()
        print(table_header("Library", "Seconds a step", "Tokens in an answer", "Peak, GiB"))
        for library, train in (("macft", train_with_macft), ("trl", train_with_trl)):
            future = fresh_process.submit(measure, train, arguments.model, prompts, arguments.batch_size)
            seconds, completion_tokens, peak_gib = future.result()
            print(table_row(library, f"{seconds:.1f}", f"{completion_tokens:.1f}", f"{peak_gib:.2f}"))


if __name__ == "__main__":
    main()
