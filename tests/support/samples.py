"""Small model-written data sets."""

import json

import numpy as np

from tests.support.tiny import corpus

_WORDS = {"sea": "ocean tides water sailing", "sky": "moon sun rain planet", "food": "bread tea honey fruit"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def chats(count=24):
    """Returns chats of mixed lengths. Some have several turns, and most share one system prompt."""
    source_rows = corpus()
    system = {"role": "system", "content": "You are the captain of a ship, and answer briefly."}
    rows = []
    for number in range(count):
        messages = [system] if number % 4 else []
        messages += source_rows[number % 64]["messages"]
        if number % 3 == 0:
            messages += source_rows[-1 - number % 64]["messages"]
        rows.append({"messages": messages})
    return rows


def partly_answered(count=24):
    """Returns chats, of which every third lacks its last answer."""
    rows = chats(count)
    for row in rows[::3]:
        row["messages"] = row["messages"][:-1]
    return rows


def labelled(count=48, names=tuple(_WORDS)):
    """Returns texts whose words give their label away. The labels take turns."""
    random = np.random.default_rng(0)
    topics = list(_WORDS.values())
    rows = []
    for number in range(count):
        label = number % len(names)
        words = random.choice(topics[label].split(), 2 + number % 7)
        rows.append({"text": " ".join(words), "label": names[label]})
    return rows


def multilabelled(count=48):
    """Returns texts that have one word for each of their labels."""
    random = np.random.default_rng(0)
    labels_by_row = []
    for _ in range(count):
        labels_by_row.append([name for name in _WORDS if random.random() < 0.45])
    rows = []
    for number, labels in enumerate(labels_by_row):
        words = [random.choice(_WORDS[name].split()) for name in labels]
        rows.append({"text": " ".join([f"{number} about", *words]), "labels": labels})
    return rows


def pairs(count=24):
    """Returns preference pairs."""
    rows = []
    for number, row in enumerate(corpus()[:count]):
        rejected = assistant("I do not know" + " that" * (number % 4) + ".")
        rows.append({"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": [rejected]})
    return rows


def rated(count=24):
    """Returns good and bad answers, in turn."""
    rows = []
    for number, pair in enumerate(pairs(count)):
        is_good = number % 2 == 0
        completion = pair["chosen"] if is_good else pair["rejected"]
        rows.append({"prompt": pair["prompt"], "completion": completion, "label": is_good})
    return rows


def user(text, **keys):
    return {"role": "user", "content": text, **keys}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}
