"""The `xquad` data set: its English part as chats, and its Spanish questions as queries for the English passages."""

import json
from pathlib import Path

from macft.json_types import JsonObject

_TEST_ARTICLE_INTERVAL = 4


def english_articles(data: Path) -> list[JsonObject]:
    """Returns the 48 articles as SQuAD stores them: each with its `title`, and its `paragraphs` with their `qas`."""
    return _articles(data, "en")


def read_articles(data: Path) -> list[list[JsonObject]]:
    """Returns the chats of each of the 48 articles. An article has five passages, with about five questions each."""
    chats_by_article = []
    for article in _articles(data, "en"):
        chats = []
        for passage in article["paragraphs"]:
            chats += [_chat(passage["context"], question) for question in passage["qas"]]
        chats_by_article.append(chats)
    return chats_by_article


def search_rows(data: Path) -> tuple[list[JsonObject], list[JsonObject]]:
    """Returns training and test rows of a Spanish `query` and its English `positive`. Every fourth article is test."""
    train: list[JsonObject] = []
    test: list[JsonObject] = []
    for number, (english, spanish) in enumerate(zip(_articles(data, "en"), _articles(data, "es"), strict=True), 1):
        rows = train if number % _TEST_ARTICLE_INTERVAL else test
        for passage, translation in zip(english["paragraphs"], spanish["paragraphs"], strict=True):
            rows += [{"query": question["question"], "positive": passage["context"]} for question in translation["qas"]]
    return train, test


def write_chats(path: Path, articles: list[list[JsonObject]]) -> Path:
    """Writes these articles' chats as JSON Lines, and returns the path."""
    lines = [json.dumps(chat) + "\n" for chats in articles for chat in chats]
    path.write_text("".join(lines), "utf-8")
    return path


def _articles(data: Path, language: str) -> list[JsonObject]:
    return list(json.loads((data / "xquad" / f"xquad.{language}.json").read_text("utf-8"))["data"])


def _chat(passage: str, question: JsonObject) -> JsonObject:
    messages = [
        {"role": "user", "content": f"{passage}\n\n{question['question']}"},
        {"role": "assistant", "content": question["answers"][0]["text"]},
    ]
    return {"messages": messages}
