"""Times a batch whose answers must fit a schema beside a free one, for the same number of tokens.

python -m benchmarks.structured_output DATA_FOLDER [machine.backend=mlx ...]
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

from benchmarks.alpaca import alpaca_prompt, read_alpaca
from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER
from macft.adapters.source import open_source
from macft.backends.decoding.sampling import Sampling
from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator
from macft.inference.session import InferenceSession
from macft.inference.structured.schemas import read_schema
from macft.recipe_files import parse_overrides, source_settings

_STEP = {
    "type": "object",
    "properties": {
        "action": {"type": "string", "maxLength": 40},
        "minutes": {"type": "integer", "minimum": 1, "maximum": 600},
        "effort": {"enum": ["low", "medium", "high"]},
    },
    "required": ["action", "minutes", "effort"],
}
SCHEMA = {"type": "object", "properties": {"steps": {"type": "array", "items": _STEP, "minItems": 8}}}
SCHEMA["required"] = ["steps"]


def prefilled(session: InferenceSession, completions: list[Completion]) -> Generator:
    """Returns a generator in which every row has begun to decode."""
    generator = Generator(session.engine)
    for completion in completions:
        generator.add(completion)
    while not all(completion.generated for completion in completions):
        generator.step()
    return generator


def step_seconds(generator: Generator) -> float:
    started = time.process_time()
    generator.step()
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the public data sets that docs/benchmarks.md lists")
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    arguments = parser.parse_intermixed_args()
    machine, _ = source_settings(parse_overrides(arguments.settings))

    with closing(InferenceSession(open_source(arguments.model, None), machine, {})) as session:
        prompts = [session.read_prompt(alpaca_prompt(row)).ids for row in read_alpaca(arguments.data)[: arguments.rows]]
        # With no stop token, and a schema that is never completed so soon, both batches stay full.
        free = prefilled(session, [Completion(prompt, (), Sampling(1000)) for prompt in prompts])
        sampling = Sampling(1000, schema=read_schema(SCHEMA))
        rows = [Completion(prompt, (), sampling) for prompt in prompts]
        for row, prompt in zip(rows, prompts):
            row.constraint = session.new_completion(prompt, sampling).constraint
        constrained = prefilled(session, rows)
        # They take turns, so that the machine's drift falls on both alike.
        pairs = [(step_seconds(free), step_seconds(constrained)) for _ in range(arguments.tokens)]
        assert not any(row.finish_reason for row in rows)
        backend = session.engine.device.backend

    free_seconds, constrained_seconds = map(statistics.mean, zip(*pairs))
    print(table_header("Backend", "Rows", "CPU ms for a step, free", "With the schema", "Share of the speed"))
    milliseconds = [f"{1000 * seconds:.0f}" for seconds in (free_seconds, constrained_seconds)]
    print(table_row(backend, arguments.rows, *milliseconds, f"{free_seconds / constrained_seconds:.0%}"))


if __name__ == "__main__":
    main()
