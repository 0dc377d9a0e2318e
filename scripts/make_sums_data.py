"""Write the bundled two-digit sums. No pair of numbers is in both files, in either order."""

import json
import random
from itertools import combinations_with_replacement
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "nemo_like/data/bundled"

if __name__ == "__main__":
    rng = random.Random(0)
    pairs = rng.sample(list(combinations_with_replacement(range(10, 50), 2)), 800)
    for name, share in {"train": pairs[200:], "validation": pairs[:200]}.items():
        with (FOLDER / f"sums_{name}.jsonl").open("w") as file:
            for a, b in (rng.sample(pair, 2) for pair in share):
                row = {"question": f"What is {a} + {b}?", "answer": str(a + b)}
                print(json.dumps(row), file=file)
