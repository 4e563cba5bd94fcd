"""The generated pages of the docs say what the source does."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["support_page.py", "reference_page.py"])
def test_page_is_up_to_date(name):
    script = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / name))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), f"Run: python scripts/{name}"
