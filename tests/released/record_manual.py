"""Records tests/fixtures/v1/manual with the released commit, which is unpacked as record.py says:

    PYTHONPATH=/tmp/released .venv/bin/python tests/released/record_manual.py NEW_FOLDER

It keeps the README's commands, the page on the Python API, and the settings that each recipe and each command of the
manual stood for.
"""

import io
import json
import re
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import yaml

from prefloop.launch import recipes
from prefloop.launch.command import main


def commands(page):
    return re.findall(r"^prefloop .*", re.sub(r" *\\\n *", " ", page.read_text("utf-8")), re.MULTILINE)


def settings(command):
    with redirect_stdout(io.StringIO()) as printed:
        assert main([*shlex.split(command, comments=True)[1:], "--cfg", "job"]) == 0, command
    return yaml.safe_load(printed.getvalue().replace(f"{recipes.FOLDER}/", "recipes/"))


if __name__ == "__main__":
    release, folder = recipes.FOLDER.parent, Path(sys.argv[1])
    folder.mkdir()
    shutil.copy(release / "docs/python.md", folder)
    (folder / "readme_commands.txt").write_text("\n".join(commands(release / "README.md")) + "\n", "utf-8")
    lines = [f"prefloop {name}" for name in recipes.built_in()]
    lines += [line for page in [release / "README.md", *sorted(release.glob("docs/*.md"))] for line in commands(page)]
    rows = [{"command": line, "settings": settings(line)} for line in dict.fromkeys(lines) if " -" not in line]
    (folder / "settings.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
