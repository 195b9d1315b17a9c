"""Running the generator on tokens."""

from dataclasses import replace

from macft.inference.generation import Completion, Generator


def generated(engine, prompts, samplings, stops=(), **room):
    generator = Generator(engine)
    generator.room = replace(generator.room, **room)
    rows = [Completion(prompt, stops, sampling) for prompt, sampling in zip(prompts, samplings)]
    for row in rows:
        generator.add(row)
    while generator:
        generator.step()
    return [row.generated for row in rows]
