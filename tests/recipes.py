"""The code in docs/tasks.md, so that tests run what a reader would paste."""

import re
from pathlib import Path

TASKS = Path(__file__).parents[1] / "docs" / "tasks.md"


def recipe(title, language):
    """The code in this language under this heading."""
    section = TASKS.read_text().split(f"\n## {title}\n")[1].partition("\n## ")[0]
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", section)[1]
