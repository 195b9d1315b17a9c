"""The English part of the `xquad` data set as chats: a passage and one question about it, and then the answer."""

import json
from pathlib import Path

from macft.json_types import JsonObject


def read_articles(data: Path) -> list[list[JsonObject]]:
    """Returns the chats of each of the 48 articles. An article has five passages, with about five questions each."""
    articles = json.loads((data / "xquad" / "xquad.en.json").read_text("utf-8"))["data"]
    chats_by_article = []
    for article in articles:
        chats = []
        for passage in article["paragraphs"]:
            chats += [_chat(passage["context"], question) for question in passage["qas"]]
        chats_by_article.append(chats)
    return chats_by_article


def write_chats(path: Path, articles: list[list[JsonObject]]) -> Path:
    """Writes these articles' chats as JSON Lines, and returns the path."""
    lines = [json.dumps(chat) + "\n" for chats in articles for chat in chats]
    path.write_text("".join(lines), "utf-8")
    return path


def _chat(passage: str, question: JsonObject) -> JsonObject:
    messages = [
        {"role": "user", "content": f"{passage}\n\n{question['question']}"},
        {"role": "assistant", "content": question["answers"][0]["text"]},
    ]
    return {"messages": messages}
