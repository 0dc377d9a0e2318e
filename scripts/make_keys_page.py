"""Write docs/keys.md from the config's schema and the table of algorithms; `make docs` runs this.

A section's introduction is its dataclass's docstring, and a key's row comes from its `setting`. In
both, a plain path such as docs/gpu.md#sizes-and-memory becomes a link.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import MISSING, Field, fields, is_dataclass
from inspect import getdoc
from pathlib import Path
from typing import Any, get_args, get_type_hints

from nemo_like.algorithms.table import ALGORITHMS, load_algorithm
from nemo_like.config import Config
from nemo_like.config.algorithm import AlgorithmConfig
from nemo_like.config.fields import KeySpec, is_setting, spec_of
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.sampling_config import SamplingConfig

DOCS = Path(__file__).resolve().parents[1] / "docs"

INTRODUCTION = """\
<!-- `make docs` writes this page from the config's dataclasses. Edit those, and run it again. -->
# Keys

Set any of these as `KEY=VALUE` on the command line, or in a config file, as
[Configuration](configuration.md) explains. A group or an experiment may change the defaults that
are given here. A default in italics is worked out for each job, and "none" means that the key is
not set, which you can write as `null`.
"""

SHARED = {"Algorithms that sample": SamplingConfig, "Algorithms with rewards": RolloutConfig}

TYPE_NAMES = {
    bool: "`true`, `false`",
    int: "an integer",
    float: "a number",
    str: "text",
    list[int]: "a list of integers",
    list[float]: "a list of numbers",
    list[str]: "a list of strings",
    Any: "see the meaning",
}


def render_page() -> str:
    sections = config_sections("Top level", Config, "") + algorithm_sections()
    return "\n".join([INTRODUCTION, *sections])


def config_sections(title: str, schema: type, prefix: str) -> list[str]:
    """The section of this dataclass, and then those of the dataclasses within it."""
    types = get_type_hints(schema)
    keys, inner_sections = [], []
    for item in filter(is_setting, fields(schema)):
        name, kind = prefix + item.name, types[item.name]
        if not is_dataclass(kind):
            keys.append(item)
        elif kind is not AlgorithmConfig:
            inner_sections += config_sections(name, kind, f"{name}.")
    return [render_section(title, schema, prefix, keys), *inner_sections]


def algorithm_sections() -> list[str]:
    """The keys that algorithms share stand once, before each algorithm's own."""
    sections, shared = [], []
    for title, base in SHARED.items():
        keys = added_fields(base, [*fields(AlgorithmConfig), *shared])
        sections.append(render_section(title, base, "algorithm.", keys))
        shared += keys
    for name in ALGORITHMS:
        schema = load_algorithm(name).Config
        section = render_section(name, schema, "algorithm.", added_fields(schema, shared))
        bases = [title for title, base in SHARED.items() if issubclass(schema, base)]
        if links := [f"[{title.lower()}](#{anchor_of(title)})" for title in bases]:
            section += f"\nIt also has the keys of all {' and of '.join(links)}.\n"
        sections.append(section)
    return sections


def added_fields(schema: type, inherited: Iterable[Field]) -> list[Field]:
    """A field that the schema declares anew, as with another default, counts as added."""
    return [item for item in fields(schema) if is_setting(item) and item not in inherited]


def render_section(title: str, schema: type, prefix: str, keys: list[Field]) -> str:
    types = get_type_hints(schema)
    lines = [f"## {title}", "", with_links(getdoc(schema)), ""]
    lines += ["| Key | Default | Allowed | Meaning |", "|---|---|---|---|"]
    for item in keys:
        key, spec = prefix + item.name, spec_of(item)
        if not spec.meaning:
            raise ValueError(f"{key} has no meaning. Declare it with setting(default, meaning).")
        allowed = describe_allowed(types[item.name], spec)
        cells = [f"`{key}`", describe_default(item), allowed, with_links(spec.meaning)]
        escaped = [cell.replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines) + "\n"


def describe_default(item: Field) -> str:
    if automatic := spec_of(item).automatic:
        return f"_{automatic}_"
    if item.default is None:
        return "none"
    if item.default is MISSING:
        return f"`{as_typed(item.default_factory())}`"
    return f"`{as_typed(item.default)}`"


def describe_allowed(kind: Any, spec: KeySpec) -> str:
    if spec.choices:
        return ", ".join(f"`{as_typed(choice)}`" for choice in spec.choices)
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    name = TYPE_NAMES[kind]
    if not spec.is_bounded:
        return name
    if spec.high == math.inf:
        return f"{name} ≥ {as_typed(spec.low)}"
    if spec.low == -math.inf:
        return f"{name} ≤ {as_typed(spec.high)}"
    return f"{name} from {as_typed(spec.low)} to {as_typed(spec.high)}"


def as_typed(value: Any) -> str:
    """The value as a user would type it in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}".replace("e-0", "e-")
    return str(value)


def with_links(text: str) -> str:
    return re.sub(r"docs/([\w-]+\.md)(?:#([\w-]+))?", link_to_heading, text)


def link_to_heading(path: re.Match[str]) -> str:
    """The link is named after its heading, or without an anchor after the page's title."""
    page, anchor = path.groups()
    for heading in re.findall(r"^#+ (.+)", (DOCS / page).read_text("utf-8"), re.MULTILINE):
        if anchor in (None, anchor_of(heading)):
            return f"[{heading}]({path[0].removeprefix('docs/')})"
    raise ValueError(f"The schema points to {path[0]}, and that page has no such heading.")


def anchor_of(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


if __name__ == "__main__":
    (DOCS / "keys.md").write_text(render_page(), "utf-8")
