"""Running the generator on tokens."""

from dataclasses import replace

from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator


def generated(engine, prompts, samplings, stops=(), **cache_limits):
    """Returns the tokens generated for each prompt. `cache_limits` replace fields of the generator's own."""
    generator = Generator(engine)
    generator.room = replace(generator.room, **cache_limits)
    completions = [Completion(prompt, stops, sampling) for prompt, sampling in zip(prompts, samplings)]
    for completion in completions:
        generator.add(completion)
    while generator:
        generator.step()
    return [completion.generated for completion in completions]
