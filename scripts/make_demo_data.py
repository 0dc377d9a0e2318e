"""Write the bundled demo set: shop orders in English, each answered with one line of JSON.

The pairs are other orders, whose rejected answer has one mistake.
"""

import argparse
import json
import random
from pathlib import Path

BUNDLED = Path(__file__).resolve().parents[1] / "nemo_like" / "data" / "bundled"
SPLITS = {
    "demo_train.jsonl": 256,
    "demo_validation.jsonl": 32,
    "pairs_train.jsonl": 256,
    "pairs_validation.jsonl": 100,
}

NAMES = ["Ada", "Ben", "Chen", "Dana", "Eli", "Fatima", "Hugo", "Ines", "Kofi", "Lena", "Omar"]
CITIES = ["Austin", "Berlin", "Cairo", "Dublin", "Lima", "Lyon", "Oslo", "Perth", "Seoul"]
GOODS = ["bowl", "candle", "chair", "hat", "kettle", "lamp", "mug", "pen", "plate", "towel"]
COLOURS = ["black", "blue", "green", "red", "white", "yellow"]
COUNTS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SENTENCES = [
    "{name} in {city} wants {goods}.",
    "Please send {goods} to {name} in {city}.",
    "Hello, this is {name} from {city}. I would like {goods}.",
    "New order for {city}: {goods}. The customer is {name}.",
    "{name} called this morning and asked us to ship {goods} to {city}.",
]


def order(rng: random.Random) -> tuple[str, str]:
    """The number of items varies, so that packing and partitioning have uneven lengths to sort."""
    name, city = rng.choice(NAMES), rng.choice(CITIES)
    items, phrases = {}, []
    for good in rng.sample(GOODS, rng.choice([1, 1, 1, 2, 2, 3, 4, 5, 6])):
        item, count = f"{rng.choice(COLOURS)} {good}", rng.randint(1, len(COUNTS))
        items[item] = count
        phrases.append(f"{COUNTS[count - 1]} {item}{'s' if count > 1 else ''}")
    goods = " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
    question = rng.choice(SENTENCES).format(name=name, city=city, goods=goods)
    return question, json.dumps({"name": name, "city": city, "items": items})


def with_mistake(answer: str, rng: random.Random) -> str:
    """Some mistakes shorten the answer, so a model starts out finding those the likelier."""
    order = json.loads(answer)
    item, count = rng.choice(list(order["items"].items()))
    mistake = rng.choice(["wrong count", "count in words", "no city", "item left out"])
    if mistake == "wrong count":
        order["items"][item] = rng.choice([n for n in range(1, len(COUNTS) + 1) if n != count])
    elif mistake == "count in words":
        order["items"][item] = COUNTS[count - 1]
    elif mistake == "item left out" and len(order["items"]) > 1:
        del order["items"][item]
    else:
        del order["city"]
    return json.dumps(order)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=BUNDLED)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    seen: set[str] = set()
    for name, size in SPLITS.items():
        lines: list[str] = []
        while len(lines) < size:
            question, answer = order(rng)
            if answer not in seen:
                seen.add(answer)
                replies = {"answer": answer}
                if name.startswith("pairs"):
                    replies = {"chosen": answer, "rejected": with_mistake(answer, rng)}
                lines.append(json.dumps({"question": question, **replies}) + "\n")
        (folder / name).write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
