"""Reading the code blocks of a page under docs/, and running its commands as a reader would.

The tests of the tutorial and the how-tos use this, so that those pages cannot go out of date.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from markdown_it import MarkdownIt

from tests.harness import ROOT


@dataclass
class Block:
    language: str
    code: str
    quoted_output: str = ""  # The `text` block that follows it on the page.


def code_blocks(page):
    """`page` is a name under docs/, or a whole path."""
    blocks = []
    for token in MarkdownIt().parse((ROOT / "docs" / page).read_text()):
        if token.type != "fence":
            continue
        if token.info == "text":
            blocks[-1].quoted_output = token.content
        else:
            blocks.append(Block(token.info, token.content))
    return blocks


def start_shell(commands, folder, log):
    """Start the commands on a CPU, in a shell in which this Python's environment is activated."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
        # The tests have a private XDG_CACHE_HOME, in which the model would be downloaded again.
        "HF_HUB_CACHE": HF_HUB_CACHE,
    }
    return subprocess.Popen(
        ["bash", "-e", "-c", commands],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def run_block(block, folder, status=0):
    """Run a block of shell commands, and return all that it printed."""
    assert block.language == "sh"
    with start_shell(block.code, folder, subprocess.PIPE) as shell:
        try:
            output, _ = shell.communicate(timeout=1200)
        finally:
            shell.terminate()
    assert shell.returncode == status, output
    return output


def assert_printed_as_quoted(block, output):
    """Each line that the page quotes was printed. A line of `...` stands for lines left out."""
    assert block.quoted_output
    for line in block.quoted_output.splitlines():
        if line != "...":
            assert line in output, output
