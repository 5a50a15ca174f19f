"""Run the Python blocks of Markdown pages. The blocks of one page share their variables, as a reader's would."""

import re
import sys
from pathlib import Path

for page in map(Path, sys.argv[1:]):
    variables = {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        print(f"{page.name}: {block.splitlines()[0]}")
        exec(compile(block, page, "exec"), variables)
