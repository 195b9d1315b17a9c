"""Times `macft serve` over HTTP: a short request behind long ones, and requests for several adapters at once.

python -m benchmarks.server [machine.backend=mlx ...] [--beside CHECKOUT]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER
from macft.adapters.adapter import B, new_adapter
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.json_types import JsonObject
from macft.models.base import open_model
from macft.recipe import Lora

_RANKS = (16, 8, 32, 16)
_LONG_PROMPTS = 64
_LONG_ANSWER_TOKENS = 4
_SHORT_PROMPT_TOKENS = 12
_HEAD_START_SECONDS = 0.2  # The long requests have all arrived by then, and are being worked on.
_WORDS = "sea sky sun ship wind rain bird fish tree road town king gold fire snow rock".split()  # noqa: SIM905
# Each is a number of adapters, and the number of requests for each.
_MIXES = ((1, 1), (1, 16), (2, 1), (4, 1), (4, 4))


class Post(NamedTuple):
    route: str
    body: JsonObject


class Wait(NamedTuple):
    """The seconds that a short request took to its first token, and that the long ones took in all."""

    short: float
    long: float


class Throughput(NamedTuple):
    tokens_per_second: float
    answers: list[str]


class Results(NamedTuple):
    """What one server measured, by case."""

    waits: dict[str, Wait]
    throughputs: dict[tuple[int, int], Throughput]


def write_adapters(model_name: str, folder: Path) -> list[Path]:
    """Writes adapters of several ranks on all linear layers, with small random updates."""
    model = open_model(model_name)
    paths = []
    for seed, rank in enumerate(_RANKS):
        adapter = new_adapter(model.spec, Lora(rank=rank, alpha=2 * rank), seed)
        rng = np.random.default_rng(seed)
        tensors = dict(adapter.tensors)
        for name, tensor in adapter.tensors.items():
            if name.endswith(B):
                tensors[name] = rng.normal(0, 0.01, tensor.shape).astype(np.float32)
        paths.append(folder / f"adapter-{seed}")
        paths[-1].mkdir()
        write_adapter(paths[-1], Source(model, replace(adapter, tensors=tensors), AdapterMetadata()))
    return paths


@contextmanager
def serving(checkout: Path, adapters: list[Path], settings: list[str]) -> Iterator[int]:
    """Runs a checkout's server on a free port of loopback, and yields the port."""
    command = [sys.executable, "-m", "macft", "serve", *map(str, adapters), *settings, "--port", "0"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "MACFT_API_KEY": ""}
    with subprocess.Popen(command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield _announced_port(process)
        finally:
            process.terminate()
            process.communicate()


def _announced_port(process: subprocess.Popen[str]) -> int:
    assert process.stderr
    log = ""
    for line in process.stderr:
        log += line
        match = re.search(r"Serving .* at http://\S+:(\d+)/v1", line)
        if match:
            return int(match[1])
    sys.exit(f"The server did not start:\n{log}")


def send(port: int, post: Post) -> JsonObject:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", f"/v1/{post.route}", json.dumps(post.body))
        response = json.load(connection.getresponse())
    if "error" in response:
        sys.exit(response["error"]["message"])
    return response


def random_texts(count: int, words: int, seed: int) -> list[str]:
    """Returns texts that share no prefix worth caching. Each word is about one token."""
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS, words)) for _ in range(count)]


def completion(prompt: str | list[str], max_tokens: int, adapter: int = 0) -> Post:
    return Post("completions", {"model": f"adapter-{adapter}", "prompt": prompt, "max_tokens": max_tokens})


def long_requests(tokens: int) -> dict[str, list[Post]]:
    texts = random_texts(_LONG_PROMPTS, tokens, seed=0)
    return {
        f"One request of {_LONG_PROMPTS} prompts": [completion(texts, _LONG_ANSWER_TOKENS)],
        f"{_LONG_PROMPTS} requests": [completion(text, _LONG_ANSWER_TOKENS) for text in texts],
        f"One request of {_LONG_PROMPTS} texts to embed": [Post("embeddings", {"model": "adapter-0", "input": texts})],
    }


def measure_wait(port: int, posts: list[Post]) -> Wait:
    """The short request comes from the same address as the long ones, and names no user."""
    (prompt,) = random_texts(1, _SHORT_PROMPT_TOKENS, seed=1)
    with ThreadPoolExecutor(len(posts)) as pool:
        started = time.perf_counter()
        pending = [pool.submit(send, port, post) for post in posts]
        time.sleep(_HEAD_START_SECONDS)
        short_started = time.perf_counter()
        send(port, completion(prompt, max_tokens=1))
        short_seconds = time.perf_counter() - short_started
        for future in pending:
            future.result()
    return Wait(short_seconds, time.perf_counter() - started)


def measure_throughput(port: int, adapters: int, requests_each: int, max_tokens: int) -> Throughput:
    """The answers are sampled with a seed, since greedy ones to such prompts would repeat them."""
    prompts = random_texts(adapters * requests_each, _SHORT_PROMPT_TOKENS, seed=2)
    posts = [completion(prompt, max_tokens, number % adapters) for number, prompt in enumerate(prompts)]
    for post in posts:
        post.body.update(temperature=1, seed=0)
    with ThreadPoolExecutor(len(posts)) as pool:
        started = time.perf_counter()
        responses = list(pool.map(send, [port] * len(posts), posts))
        seconds = time.perf_counter() - started
    tokens = sum(response["usage"]["completion_tokens"] for response in responses)
    return Throughput(tokens / seconds, [response["choices"][0]["text"] for response in responses])


def measure(port: int, arguments: argparse.Namespace) -> Results:
    measure_throughput(port, len(_RANKS), 1, max_tokens=4)  # This loads the adapters.
    results = Results({}, {})
    if arguments.only != "adapters":
        for name, posts in long_requests(arguments.prompt_tokens).items():
            results.waits[name] = measure_wait(port, posts)
    if arguments.only != "waits":
        for mix in _MIXES:
            results.throughputs[mix] = measure_throughput(port, *mix, arguments.max_tokens)
    return results


def print_waits(results_by_server: dict[str, Results]) -> None:
    print(table_header("Ahead of the short request", "Server", "Their time, s", "Its first token, s", "Share"))
    first, *_ = results_by_server.values()
    for case in first.waits:
        for server, results in results_by_server.items():
            short, long = results.waits[case]
            print(table_row(case, server, f"{long:.2f}", f"{short:.2f}", f"{short / long:.1%}"))
    print()


def print_throughputs(results_by_server: dict[str, Results]) -> None:
    """Each server's answers are compared with the first's."""
    print(table_header("Adapters", "Requests for each", "Server", "Tokens/s", "Same answers"))
    first, *_ = results_by_server.values()
    for mix, (_, expected) in first.throughputs.items():
        for server, results in results_by_server.items():
            rate, answers = results.throughputs[mix]
            same_count = sum(answer == other for answer, other in zip(answers, expected))
            print(table_row(*mix, server, f"{rate:.1f}", f"{same_count} of {len(answers)}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another checkout of macft, to time as well")
    parser.add_argument("--only", choices=["waits", "adapters"])
    parser.add_argument("--prompt-tokens", type=int, default=128, help="the length of a long prompt")
    parser.add_argument("--max-tokens", type=int, default=32, help="the length of an adapter's answers")
    arguments = parser.parse_intermixed_args()

    checkouts = {"macft": Path(__file__).parents[1]}
    if arguments.beside:
        checkouts[arguments.beside.resolve().name] = arguments.beside.resolve()
    results_by_server = {}
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(arguments.model, Path(folder))
        for name, checkout in checkouts.items():
            with serving(checkout, adapters, arguments.settings) as port:
                results_by_server[name] = measure(port, arguments)
    if arguments.only != "adapters":
        print_waits(results_by_server)
    if arguments.only != "waits":
        print_throughputs(results_by_server)


if __name__ == "__main__":
    main()
