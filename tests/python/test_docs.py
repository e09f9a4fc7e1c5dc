"""The manual stays true to the product."""

import re
from pathlib import Path

import pytest

from fulmen._core import describe_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, monkeypatch):
    assert "assert " in code, "an example shows its result with an assert"
    monkeypatch.chdir(ROOT)
    exec(code, {})


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "engine.md").read_text(encoding="utf-8")
    assert [setting.name for setting in describe_settings() if f"`{setting.name}`" not in page] == []


def test_includes_follow_the_documented_order():
    order = re.findall(r"^\| `src/(\w+)/`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"), re.M)
    assert sorted(order) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    for number, folder in enumerate(order):
        for path in (ROOT / "src" / folder).rglob("*.*"):
            used = set(re.findall(r'#include "(\w+)/', path.read_text(encoding="utf-8")))
            assert used <= {"fulmen", *order[: number + 1]}, path
