"""Draws the price tags in `tags/`, and writes `tags.csv`, which says what is on each.

python recipes/data/draw_tags.py
"""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ITEMS = [
    *("Apples", "Bread", "Butter", "Carrots", "Cheese", "Coffee", "Eggs", "Flour", "Grapes", "Honey", "Lemons"),
    *("Milk", "Noodles", "Olives", "Onions", "Pears", "Pepper", "Rice", "Salmon", "Soap", "Sugar", "Tea", "Yogurt"),
]
COLORS = {"red": "#f0504a", "yellow": "#ffe14d", "green": "#5fd068", "blue": "#5aa9ff"}
PROMPT = "Read this price tag as JSON."
LABELLED_TAGS = 48
SIDE = 256
PALETTE_COLORS = 16  # It keeps each file to a few KB.


def draw_tag(item: str, price: str, color: str, generator: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(picture)
    x = SIDE // 2 + generator.randint(-16, 16)
    y = SIDE // 2 + generator.randint(-30, 30)
    pen.rounded_rectangle((x - 100, y - 70, x + 100, y + 70), 16, COLORS[color])
    pen.text((x, y - 30), item, "black", ImageFont.load_default(34), anchor="mm")
    pen.text((x, y + 25), f"${price}", "black", ImageFont.load_default(48), anchor="mm")
    return picture.rotate(generator.uniform(-10, 10), Image.Resampling.BICUBIC, fillcolor="white")


def main() -> None:
    folder = Path(__file__).parent
    (folder / "tags").mkdir(exist_ok=True)
    generator = random.Random(0)
    names = [f"{number:02}.png" for number in range(1, LABELLED_TAGS + 1)]
    rows = []
    for name in [*names, "new.png"]:
        item = generator.choice(ITEMS)
        price = f"{generator.randint(49, 1999) / 100:.2f}"
        color = generator.choice(list(COLORS))
        draw_tag(item, price, color, generator).quantize(PALETTE_COLORS).save(folder / "tags" / name, optimize=True)
        rows.append([f"tags/{name}", PROMPT, item, price, color])

    with (folder / "tags.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["image", "prompt", "item", "price", "color"])
        writer.writerows(rows[:LABELLED_TAGS])


if __name__ == "__main__":
    main()
