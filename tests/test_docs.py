"""The manual's examples run, and its links lead somewhere.

A page's `python` blocks and the `$ matloom` lines of its `console` blocks run in order, in one
empty folder. A block fenced as `python title="name.py"` (or any language) is written to that file
instead. A command must exit with 0, or with N if its line ends in `# exits N`. One that
downloads a model is left to test_recipes.py.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
#: Its examples need models and files, and have tests of their own.
RECIPES = ROOT / "docs" / "recipes.md"
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


def has_examples(page):
    languages = {block[1] for block in FENCE.finditer(page.read_text())}
    return page != RECIPES and bool(languages & {"python", "console"})


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name)
def test_examples_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        language, title, body = block.groups()
        if title:
            Path(title).write_text(body)
            # Another page may have imported its own file of this name.
            monkeypatch.delitem(sys.modules, Path(title).stem, raising=False)
        elif language == "python":
            padding = "\n" * text.count("\n", 0, block.start(3))  # keeps the page's line numbers
            exec(compile(padding + body, str(page), "exec"), namespace)
        elif language == "console":
            for line in re.findall(r"^\$ matloom (.*)", body.replace("\\\n", ""), re.MULTILINE):
                if " hf:" in line:
                    continue
                status = re.search(r"# exits (\d+)$", line)
                outcome = cli(*shlex.split(line, comments=True))
                assert outcome.status == (int(status[1]) if status else 0), (line, outcome.err)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or target.suffix != ".md" or anchor in anchors(target), link
