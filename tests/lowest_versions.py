"""Prints pip constraints that pin each dependency to the lowest version that the project allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["server"], *extras["cuda12"]]:
    name, version = re.match(r"([\w-]+)(?:\[.*\])?[>=]=(\d+(?:\.\d+)*)", requirement).groups()
    print(f"{name}=={version}")
