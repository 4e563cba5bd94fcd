"""The manual is true: its examples run and print what it shows, its commands parse, and its links lead somewhere.

The `python` blocks of one page share a namespace. A `text` block shows what the `python` block before it prints on the
cpu, with `...` for anything left out. Other output and diagrams go in blocks that name no language.
"""

import doctest
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

from parigrad.cli.main import app

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    code: str
    line: int  # Of its opening fence.
    output: str | None = None


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    text, found = text_of(page), []
    for block in FENCED.finditer(text):
        language, body = block.groups()
        line = text.count("\n", 0, block.start()) + 1
        if language == "python":
            found.append(Example(body, line))
        elif language == "text":
            assert found and found[-1].output is None, f"{page.name}:{line} shows output that no example prints"
            found[-1] = found[-1]._replace(output=body)
    return found


def run_examples(page, capsys, compares_output):
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        # The blank lines make a traceback name the line of the page.
        exec(compile("\n" * example.line + example.code, str(page), "exec"), namespace)
        printed = capsys.readouterr().out
        if compares_output and example.output is not None:
            is_shown = doctest.OutputChecker().check_output(example.output, printed, doctest.ELLIPSIS)
            assert is_shown, f"the example at {page.name}:{example.line} prints:\n{printed}"


def commands(page):
    """The arguments of each `parigrad` command in the shell blocks."""
    scripts = [body for language, body in FENCED.findall(text_of(page)) if language == "sh"]
    lines = [shlex.split(line, comments=True) for x in scripts for line in x.replace("\\\n", "").splitlines()]
    return [words[words.index("parigrad") + 1 :] for words in lines if "parigrad" in words]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(page):
    """The relative ones."""
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", text_of(page)))
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose)


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (bool(anchor) and anchor not in anchors(target))


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=lambda page: page.name)


@pages_with(lambda page: re.search(r"^```(python|text)$", text_of(page), re.MULTILINE))
def test_examples_run_and_print_what_the_page_shows(page, device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(page, capsys, compares_output=device == "cpu")


@pages_with(commands)
def test_commands_use_options_that_exist(page):
    subcommands = typer.main.get_command(app).commands
    for name, *arguments in commands(page):
        command = subcommands[name]
        # The parser alone, since the files that a command names are not here. It raises on an unknown option.
        command.make_parser(command.context_class(command, **command.context_settings)).parse_args(arguments)


@pages_with(links)
def test_links_lead_to_files_and_headings(page):
    assert [link for link in links(page) if is_broken(link, page)] == []


def test_the_readme_lists_every_page_once():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", text_of(ROOT / "README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in MANUAL)


def test_pages_that_the_source_names_exist():
    folders = "src", "scripts", "examples", "benchmarks"
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {link for path in sources for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", text_of(path))}
    assert named
    assert [link for link in named if is_broken(link, ROOT / "README.md")] == []


def test_wrong_output_and_broken_links_are_noticed(tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text(
        "## The `pg.Trainer`\n\n[a](#the-pgtrainer) [b](page.md#comment) [`c`](gone.md) `f[0](x)`\n\n"
        "```python\n# Comment\nprint(1 + 1)\n```\n\n```text\n3\n```\n"
    )
    assert [link for link in links(page) if is_broken(link, page)] == ["page.md#comment", "gone.md"]
    with pytest.raises(AssertionError, match=r"page\.md:5 prints:\n *2"):
        run_examples(page, capsys, compares_output=True)
