"""Print a pin to the lower bound of every requirement that users install, as pip constraints."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in sum((extras[name] for name in extras if name != "dev"), project["dependencies"]):
    print(re.sub(r"(\[.*\])?>=", "==", requirement))
