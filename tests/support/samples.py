"""Small model-written data sets."""

import json

import numpy as np

from tests.support.tiny import corpus

_WORDS = {"sea": "ocean tides water sailing", "sky": "moon sun rain planet", "food": "bread tea honey fruit"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def chats(count=24):
    """Of mixed lengths, some with several turns, and most behind one system prompt."""
    rows, system = corpus(), [{"role": "system", "content": "You are the captain of a ship, and answer briefly."}]
    return [
        {"messages": system * (i % 4 > 0) + rows[i % 64]["messages"] + rows[-1 - i % 64]["messages"] * (i % 3 == 0)}
        for i in range(count)
    ]


def labelled(count=48, names=tuple(_WORDS)):
    random, topics = np.random.default_rng(0), list(_WORDS.values())
    return [
        {"text": " ".join(random.choice(topics[i % len(names)].split(), 2 + i % 7)), "label": names[i % len(names)]}
        for i in range(count)
    ]


def multilabelled(count=48):
    random = np.random.default_rng(0)
    chosen = [[name for name in _WORDS if random.random() < 0.45] for _ in range(count)]
    return [
        {"text": " ".join([f"{i} about", *(random.choice(_WORDS[name].split()) for name in names)]), "labels": names}
        for i, names in enumerate(chosen)
    ]


def pairs(count=24):
    return [
        {
            "prompt": row["messages"][:1],
            "chosen": row["messages"][1:],
            "rejected": [{"role": "assistant", "content": "I do not know" + " that" * (i % 4) + "."}],
        }
        for i, row in enumerate(corpus()[:count])
    ]


def rated(count=24):
    """Good and bad answers, in turn."""
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if i % 2 else "chosen"], "label": i % 2 == 0}
        for i, row in enumerate(pairs(count))
    ]


def user(text, **keys):
    return {"role": "user", "content": text, **keys}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}
