"""A small data set in which several rows are about one document."""

import numpy as np

from tests.support.samples import assistant, user

_VOCABULARY = ["ocean", "tides", "water", "sailing", "moon", "sun", "rain", "planet", "bread", "tea", "honey", "fruit"]


def questions_about(documents=6, per_document=4, words=40):
    """Returns chats that each have a document of random words and one question about it. The documents take turns."""
    random = np.random.default_rng(0)
    texts = [random.choice(_VOCABULARY, words + 3 * number).tolist() for number in range(documents)]
    rows = []
    for place in range(per_document):
        for text in texts:
            prompt = f"{' '.join(text)}\n\nWhat is word {place}?"
            rows.append({"messages": [user(prompt), assistant(f"{place} is {text[place]}.")]})
    return rows
