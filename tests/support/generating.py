"""Running the generator on tokens."""

from dataclasses import replace

from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator


def generated(engine, prompts, samplings, stops=(), **cache_budget):
    """Returns the tokens generated for each prompt. `cache_budget` replace fields of the generator's own."""
    generator = Generator(engine)
    generator.cache_budget = replace(generator.cache_budget, **cache_budget)
    completions = [Completion(prompt, stops, sampling) for prompt, sampling in zip(prompts, samplings)]
    for completion in completions:
        generator.add(completion)
    while generator:
        generator.step()
    return [completion.generated for completion in completions]
