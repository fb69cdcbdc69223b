import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def example(page, word):
    """The manual's one example that has this word in it."""
    blocks = re.findall(r"```\w+\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (found,) = [block for block in blocks if word in block]
    return found
