"""docs/keys.md follows the schema, and a key's declared limits are the ones that are enforced."""

import re
from dataclasses import dataclass

import pytest

from nemo_like.algorithms.api import RolloutConfig, setting
from nemo_like.algorithms.table import ALGORITHMS, load_algorithm
from nemo_like.config import Config
from nemo_like.config.checks import check
from nemo_like.config.fields import settings
from nemo_like.errors import UserError
from scripts import make_keys_page

PAGE = make_keys_page.DOCS / "keys.md"


def test_the_page_is_up_to_date():
    assert PAGE.read_text("utf-8") == make_keys_page.render_page(), "Run `make docs`."


def test_the_page_lists_exactly_the_keys_and_each_has_a_meaning():
    keys = set()
    for name in ALGORITHMS:
        for key, _, spec in settings(Config(algorithm=load_algorithm(name).Config())):
            assert spec.meaning.endswith("."), f"Describe {key} in a full sentence."
            keys.add(key)
    listed = re.findall(r"^\| `([\w.]+)` \|", PAGE.read_text("utf-8"), re.MULTILINE)
    assert set(listed) == keys
    assert listed.count("algorithm.max_new_tokens") == 1


def test_links_to_the_page_name_its_sections():
    headings = re.findall(r"^## (.+)", PAGE.read_text("utf-8"), re.MULTILINE)
    manual = "".join(page.read_text("utf-8") for page in PAGE.parent.glob("*.md"))
    linked = set(re.findall(r"keys\.md#([\w-]+)", manual))
    assert linked and linked <= set(map(make_keys_page.anchor_of, headings))


def test_a_pointer_to_a_missing_heading_is_refused():
    with pytest.raises(ValueError, match="no such heading"):
        make_keys_page.with_links("See docs/gpu.md#nowhere.")


@dataclass(frozen=True)
class UsersConfig(RolloutConfig):
    plain: float = -1.0
    floor: float = setting(0.0, high=0)
    order: int = setting(1, choices=[1, 2])
    shares: list[float] = setting([0.5], "Each is a share.", low=0, high=1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"floor": 0.5}, "algorithm.floor=0.5 is out of range. Use a value of at most 0."),
        ({"order": 3}, "algorithm.order=3 is unknown. Use one of: 1, 2."),
        ({"shares": [1, 2]}, "algorithm.shares=2 is out of range. Use a value from 0 to 1."),
    ],
)
def test_a_users_keys_may_have_limits_and_need_no_meaning(values, message):
    check(Config(algorithm=UsersConfig()))
    with pytest.raises(UserError) as refusal:
        check(Config(algorithm=UsersConfig(**values)))
    assert str(refusal.value) == message
