"""A task asks where an item is. Its room is drawn at random, so only the tool can tell it."""

import itertools
import random

TRAINING_ITEMS = (
    "book lamp cup phone pen shoe ball map coin ring bag watch chair box knife coat "
    "bottle brush clock doll fork glove hammer jar kite letter mirror pillow rope spoon"
)
HELD_OUT_ITEMS = (
    "plate towel candle basket camera drum flag guitar helmet ladder magnet needle "
    "pencil radio scarf ticket umbrella vase wallet whistle blanket bowl comb sock"
)
ROOMS = ["kitchen", "hall", "garage", "office", "bedroom", "cellar", "bathroom", "library"]
QUESTIONS = ["Where is the {}?", "I lost my {}.", "Which room is the {} in?", "Where did I leave my {}?"]


def make_tasks(items: str, count: int) -> list[dict[str, str]]:
    """The same tasks every time, going through the items in turn."""
    draw = random.Random(items)
    return [
        {"question": draw.choice(QUESTIONS).format(item), "item": item, "room": draw.choice(ROOMS)}
        for item in itertools.islice(itertools.cycle(items.split()), count)
    ]
