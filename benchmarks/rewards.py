"""GRPO's steps a second and peak memory on the CPU in float32, from macft and from TRL, in fresh processes.

python -m benchmarks.rewards DATA_FOLDER
"""

import argparse
import contextlib
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.random_model import TOKENIZER

PROMPT_TOKENS, GROUP_SIZE, ANSWER_TOKENS, RANK, LEARNING_RATE = 256, 8, 64, 16, 1e-5
Chat = list[dict[str, str]]
Steps = list[tuple[float, float]]
"""When each ended, and its answers' mean length."""


def reward(answer: str, *_: Any) -> float:
    """It differs within every group, so that no backward pass is spared."""
    return zlib.crc32(answer.encode()) / 2**32


def write_prompts(data: Path, model: str, count: int) -> list[Chat]:
    """Each asks for far more than an answer may hold."""
    from transformers import AutoTokenizer

    def asking(tokens: list[int]) -> Chat:
        request = "Write a long and detailed essay about all of the above."
        return [{"role": "user", "content": f"{tokenizer.decode(tokens)}\n\n{request}"}]

    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = json.loads((data / "alpaca_style" / "instruction-data.json").read_text())
    text = tokenizer.encode(" ".join(row["output"] for row in rows[:400]))
    room = PROMPT_TOKENS - len(tokenizer.apply_chat_template(asking([]), add_generation_prompt=True)["input_ids"])
    return [asking(text[number * room :][:room]) for number in range(count)]


def with_macft(model: str, chats: list[Chat], batch_size: int, folder: str) -> Steps:
    import macft

    def record(line: dict[str, Any]) -> None:
        steps.append((time.perf_counter(), line["answer_tokens"]))
        if len(steps) * batch_size == len(chats):
            raise StopIteration  # The report is no part of a step.

    steps: Steps = []
    train = {"epochs": 1, "batch_size": batch_size, "group_size": GROUP_SIZE, "max_new_tokens": ANSWER_TOKENS}
    recipe = {"model": model, "task": "grpo", "reward": f"{__file__}:reward", "output": f"{folder}/run"}
    recipe |= {"data": {"train": [{"messages": chat} for chat in chats], "valid": "none"}, "lora": {"rank": RANK}}
    recipe |= {"train": train | {"learning_rate": LEARNING_RATE}, "machine": {"backend": "torch", "device": "cpu"}}
    with contextlib.suppress(StopIteration):
        macft.train(recipe, callback=record)
    return steps


def with_trl(model: str, chats: list[Chat], batch_size: int, folder: str) -> Steps:
    import datasets
    import peft
    import transformers
    import trl

    class Record(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "completions/mean_length" in logs:
                steps.append((time.perf_counter(), logs["completions/mean_length"]))

    def rewards(completions: list[Chat], **_: Any) -> list[float]:
        return [reward(chat[0]["content"]) for chat in completions]

    steps: Steps = []
    config = trl.GRPOConfig(
        folder, use_cpu=True, bf16=False, gradient_checkpointing=False, num_train_epochs=1, logging_steps=1,
        per_device_train_batch_size=batch_size * GROUP_SIZE, num_generations=GROUP_SIZE, learning_rate=LEARNING_RATE,
        max_completion_length=ANSWER_TOKENS, model_init_kwargs={"dtype": "float32"}, save_strategy="no",
        report_to="none", disable_tqdm=True,
    )  # fmt: skip
    lora = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    data = datasets.Dataset.from_list([{"prompt": chat} for chat in chats])
    trainer = trl.GRPOTrainer(model, rewards, config, data, peft_config=lora, callbacks=[Record()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return steps


def measured(contender: Any, given: argparse.Namespace, chats: list[Chat]) -> tuple[float, float, float]:
    """Seconds a step after the first, the answers' mean length, and the process's peak in GiB."""
    with tempfile.TemporaryDirectory() as folder:
        ends, lengths = zip(*contender(given.model, chats, given.batch_size, folder))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (ends[-1] - ends[0]) / (len(ends) - 1), sum(lengths[1:]) / (len(ends) - 1), peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--batch-size", type=int, default=1, help="prompts in a step")
    given = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        chats = pool.submit(write_prompts, given.data, given.model, (given.steps + 1) * given.batch_size).result()
        print("| Library | Seconds a step | Tokens in an answer | Peak, GiB |\n" + "| --- " * 4 + "|")
        for contender in (with_macft, with_trl):
            seconds, length, peak = pool.submit(measured, contender, given, chats).result()
            print(f"| {contender.__name__.removeprefix('with_')} | {seconds:.1f} | {length:.1f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
