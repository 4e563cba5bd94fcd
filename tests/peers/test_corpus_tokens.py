"""Cached tokens against those that `transformers` gives for the whole text, with real tokenizers from the hub."""

import json
from pathlib import Path

import pytest
import transformers
from corpora import stored, whole

import parigrad as pg
from parigrad.training.tokenizer_choice import chosen_tokenizer

PAGES = [path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].glob("docs/*.md"))]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_streamed_text_and_documents_give_the_same_tokens(name, tmp_path):
    try:
        ours = chosen_tokenizer(name)
    except pg.FileError as error:
        pytest.skip(str(error))
    # AutoTokenizer would drop the splitting of digits that SmolLM2's tokenizer.json asks for.
    theirs, prose = transformers.PreTrainedTokenizerFast.from_pretrained(name), "".join(PAGES)
    end = transformers.AutoTokenizer.from_pretrained(name).eos_token_id
    text = prose * 2 + prose.replace("\n", " ") * 3  # Cut at the ends of lines, and then where there are none.
    (tmp_path / "a.txt").write_text(text, "utf-16", newline="\r\n")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": page}) + "\n" for page in PAGES))
    assert ours.vocabulary == len(theirs)
    assert whole(stored(tmp_path / "a.txt", tokenizer=ours)).tolist() == theirs.encode(text)
    documents = [token for page in PAGES for token in (*theirs.encode(page), end)]
    assert whole(stored(tmp_path / "a.jsonl", tokenizer=ours)).tolist() == documents
