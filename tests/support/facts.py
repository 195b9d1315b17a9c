"""A model-written task that a tiny model learns in a few steps, and whose answers can be scored."""

import csv

ANSWERS = {"sea": "water", "sun": "fire", "bread": "food", "moon": "night"}
RECIPE = {"train__steps": 80, "train__batch_size": 8, "train__learning_rate": 0.005, "train__max_new_tokens": 6}


def rows(count=48):
    """Returns distinct questions, each a number and a word. The word alone decides the answer."""
    words = list(ANSWERS)
    table = []
    for number in range(count):
        repetition, position = divmod(number, len(words))
        word = words[position]
        table.append({"id": number, "question": f"{repetition} {word}", "answer": ANSWERS[word]})
    return table


def write_csv(path, table):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)
    return path


def read_csv(path, **options):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **options))
