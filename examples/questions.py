"""Writes pictures of dots and a CSV of questions about them, to try docs/vlm.md on before you bring your own.

python examples/questions.py
"""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw


def write(count=200):
    Path("pictures").mkdir()
    rng = random.Random(0)
    with open("questions.csv", "x", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "question", "answer"])
        for number in range(count):
            picture, dots = Image.new("RGB", (224, 224), "white"), rng.randint(1, 5)
            for cell in rng.sample(range(16), dots):
                ImageDraw.Draw(picture).circle((28 + 56 * (cell % 4), 28 + 56 * (cell // 4)), 18, "red")
            picture.save(path := f"pictures/{number}.png")
            table.writerow([path, "How many dots are there?", dots])


if __name__ == "__main__":
    write()
