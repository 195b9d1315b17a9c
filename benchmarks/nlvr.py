"""Questions about the pictures of the `nlvr` data set, made from its record of each picture's shapes."""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_COLORS = {"Yellow": "yellow", "Black": "black", "#0099ff": "blue"}


class Question(NamedTuple):
    image: Path
    text: str
    answer: str

    def as_row(self) -> dict[str, object]:
        """Returns the question as a chat in TRL's form."""
        messages = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.text}]},
            {"role": "assistant", "content": [{"type": "text", "text": self.answer}]},
        ]
        return {"messages": messages, "images": [str(self.image)]}


def read_questions(data: Path, images: int, per_image: int) -> list[Question]:
    """Returns up to four questions about each of the first pictures."""
    folder = data.resolve() / "nlvr"
    questions = []
    for line in (folder / "dev.json").read_text("utf-8").splitlines()[:images]:
        record = json.loads(line)
        shapes = [shape for box in record["structured_rep"] for shape in box]
        colors = Counter(_COLORS[shape["color"]] for shape in shapes)
        kinds = Counter(shape["type"] for shape in shapes)
        answers = {
            "How many shapes are there?": len(shapes),
            "Which color has the most shapes?": colors.most_common(1)[0][0],
            "Count the yellow shapes.": colors["yellow"],
            "Give the number of squares.": kinds["square"],
        }
        image = folder / "images" / f"dev-{record['identifier']}-0.png"
        questions += [Question(image, text, str(answer)) for text, answer in answers.items()][:per_image]
    return questions
