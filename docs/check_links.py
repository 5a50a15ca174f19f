"""Check the manual's relative links and anchors, and the pages that the source code names."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("pipeline", "trainer", "cli", "benchmarks", "examples", "manifests")


def read_prose(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page: Path) -> set[str]:
    """The anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_links() -> Iterator[tuple[Path, Path, str]]:
    """For each link: the file that contains it, its target and its anchor."""
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
            yield page, page.parent / (target or page.name), anchor
    for directory in SOURCE_DIRECTORIES:
        for path in [*ROOT.glob(f"{directory}/**/*.py"), *ROOT.glob(f"{directory}/**/*.toml")]:
            for target, anchor in re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text()):
                yield path, ROOT / target, anchor


if __name__ == "__main__":
    errors = [
        f"{path}: broken link to {target}#{anchor}".rstrip("#")
        for path, target, anchor in find_links()
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    sys.exit("\n".join(errors) or None)
