"""Writes the tutorial's two files in the current folder: marked-up text to learn features from, and minimal pairs."""

import csv
import json
import random
from itertools import permutations
from pydoc_data.topics import topics

NAMES = ["code", "em", "gui", "var", "link", "file", "key", "app"]
STARTS = ["Wait a moment. Then click the", "Save your work. Now close the", "This is simple. First look at the"]
ADJECTIVES = ["main", "next", "top", "first"]
NOUNS = ["window", "panel", "button", "list"]

generator = random.Random(0)


def marked_up(paragraph: str) -> str:
    """Some runs of words get a tag round them, and some a name in parentheses."""
    words, pieces = paragraph.split(), []
    while words:
        count, name = generator.randint(1, 5), generator.choice(NAMES)
        run, words = " ".join(words[:count]), words[count:]
        pieces += generator.choices([run, f"<{name}>{run}</{name}>", f"({name}) {run}"], weights=[6, 2, 1])
    return " ".join(pieces)


paragraphs = [one for text in topics.values() for one in text.split("\n\n") if len(one.split()) > 25]
with open("tags.jsonl", "w", encoding="utf-8") as file:
    file.writelines(json.dumps({"text": marked_up(one)}) + "\n" for one in dict.fromkeys(paragraphs))

with open("tags.csv", "w", encoding="utf-8", newline="") as file:
    rows = csv.writer(file)
    rows.writerow(["clean", "corrupt", "clean_answer", "corrupt_answer"])
    for tag, decoy in permutations(NAMES, 2):
        start, adjective, noun = map(generator.choice, (STARTS, ADJECTIVES, NOUNS))
        clean = f"{start} <{tag}>{adjective} ({decoy}) {noun}</"
        rows.writerow([clean, f"{start} ({tag}){adjective} <{decoy}> {noun}</", tag, decoy])
