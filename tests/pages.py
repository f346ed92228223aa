"""Reading and running the examples in the docs."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs/guides"


def fenced(page):
    return re.findall(r"^```([^\n]*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in fenced(page) if language in languages]


def commands(text):
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("fmdscale ")]


def follow_guide(name, run_command):
    """Run a guide's Python and its commands in their order, in the current folder, and give its variables."""
    variables = {}
    for language, text in fenced(GUIDES / f"{name}.md"):
        if language == "python":
            exec(compile(text, f"{name}.md", "exec"), variables)
        elif language == "sh tested":
            for command in commands(text):
                run_command(command)
    return SimpleNamespace(**variables)
