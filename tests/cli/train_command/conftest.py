"""Each test here runs `parigrad train` in a folder of its own, which holds a text."""

from pathlib import Path

import pytest
from training_runs import TEXT, records_in

from parigrad.cli.main import main


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, newline="\n")


@pytest.fixture
def train(capsys, whole_sample):
    """Gives the records and the notes of a run that ends with this status."""

    def run(*arguments, status=0):
        found, (output, notes) = main(["train", "--json", *map(str, arguments)]), capsys.readouterr()
        assert found == status, notes
        return records_in(output), notes

    return run
