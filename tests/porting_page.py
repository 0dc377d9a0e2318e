"""Reading docs/porting.md: the files that a reader is to save, and the names in its tables."""

import re
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.harness import ROOT
from tests.manual import code_blocks

PAGE = "porting.md"


def save_files(folder):
    """A block is a file if its first line is a comment that names one."""
    for block in code_blocks(PAGE):
        if named := re.match(r"\{?# (my_conf/\S+)", block.code):
            path = folder / named[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.code)


def trl_arguments(class_name):
    """The keywords that the page gives to this config class of TRL's."""
    [code] = [one.code for one in code_blocks(PAGE) if f"args = {class_name}(" in one.code]
    namespace = {class_name: dict}
    exec(code, namespace)
    return namespace["args"]


def code_spans():
    """Each span of code, after the heading of its column, which outside a table is empty."""
    tokens = MarkdownIt().enable("table").parse((ROOT / "docs" / PAGE).read_text())
    headings, column = [], 0
    for before, token in pairwise(tokens):
        if token.type == "table_open":
            headings = []
        elif token.type == "tr_open":
            column = 0
        elif token.type == "inline":
            heading = ""
            if before.type == "th_open":
                headings.append(token.content)
            elif before.type == "td_open":
                heading = headings[column]
                column += 1
            for child in token.children:
                if child.type == "code_inline":
                    yield heading, child.content
