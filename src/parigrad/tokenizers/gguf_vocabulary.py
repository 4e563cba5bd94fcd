"""Rebuilds a model's tokenizer and chat template from a GGUF file's metadata."""

import re
from typing import Any

from gguf import TokenType

from parigrad.core.errors import FileError
from parigrad.core.extras import require
from parigrad.io.gguf import GgufFile
from parigrad.tokenizers.base import AbsentTokenizer, FastTokenizer, Tokenizer

_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)  # Never cut into pieces.
_SPACE = "▁"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
# A file only names the way its text is cut into words. These are the patterns, applied in turn.
_SPLITS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), [_GPT2_WORDS]),
    **dict.fromkeys(_LLAMA3, [_LLAMA3_WORDS]),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), [_LLAMA3_WORDS.replace("{1,3}", "")]),
    "smollm": [r"\p{N}", _GPT2_WORDS],
}
# A file names one end token, where its model may have had several.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")


class _Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.tokens = self.items("tokens", str)
        self.types = self.items("token_type", int, len(self.tokens), [TokenType.NORMAL.value] * len(self.tokens))
        self.ids = {token: number for number, token in enumerate(self.tokens)}

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"tokenizer.ggml.{key}", default)

    def corrupt(self, fault: str) -> FileError:
        return FileError(f"{self.file.path} has a corrupt tokenizer: {fault:.200}. Download or convert it again.")

    def items(self, key: str, kind: type, count: int | None = None, default: Any = None) -> list[Any]:
        items = self.get(key, default)
        if not isinstance(items, list) or count not in (None, len(items)) or (items and type(items[0]) is not kind):
            raise self.corrupt(f"tokenizer.ggml.{key} is missing, or is not a list of the right kind and length")
        return items

    def token_id(self, role: str) -> int | None:
        number = self.get(f"{role}_token_id")
        if number is not None and (type(number) is not int or not 0 <= number < len(self.tokens)):
            raise self.corrupt(f"its {role} token, {number!r}, is not one of its {len(self.tokens)} tokens")
        return number


def tokenizer_of(file: GgufFile) -> Tokenizer:
    model, words = (str(file.metadata.get(f"tokenizer.ggml.{key}")) for key in ("model", "pre"))
    if model != "llama" and (model != "gpt2" or words not in _SPLITS):
        key, value = ("pre", words) if model == "gpt2" else ("model", model)
        return AbsentTokenizer(
            f"{file.path} has tokenizer.ggml.{key} = {value!r:.80}, which is not supported. "
            "Load the model from its hub name or folder, or give it tokens."
        )
    tokenizers, vocabulary = require("tokenizers"), _Vocabulary(file)
    backend = _by_scores(tokenizers, vocabulary) if model == "llama" else _by_merges(tokenizers, vocabulary, words)
    whole = [(x, kind) for x, kind in zip(vocabulary.tokens, vocabulary.types, strict=True) if kind in _WHOLE]
    backend.add_tokens(
        [tokenizers.AddedToken(x, normalized=False, special=kind != TokenType.USER_DEFINED) for x, kind in whole]
    )
    ids = {role: vocabulary.token_id(role) for role in ("bos", "eos", "eot", "eom")}
    for role in ("unknown", "padding"):  # Older files have -1 for none.
        ids[role] = n if (n := vocabulary.get(f"{role}_token_id")) in range(len(vocabulary.tokens)) else None
    if ids["bos"] is not None and vocabulary.get("add_bos_token", model == "llama" or words in _LLAMA3):
        text = vocabulary.tokens[ids["bos"]]
        name = text if re.fullmatch(r"[^\s:$]+", text) else "start"  # Others mean something in a template.
        start = {"id": name, "ids": [ids["bos"]], "tokens": [text]}
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{name} $A", special_tokens=[start])
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    named = {f"{name}_token": vocabulary.tokens[n] for name, role in roles.items() if (n := ids[role]) is not None}
    ends = [
        ids["eot"],
        ids["eom"],
        *(vocabulary.ids[x] for x, kind in whole if kind == TokenType.CONTROL and x in _ENDS),
    ]
    if not isinstance(template := file.metadata.get("tokenizer.chat_template"), str | None):
        raise vocabulary.corrupt("its chat template is not text")
    return FastTokenizer(backend, template, named, [number for number in ends if number is not None])


def _by_merges(tokenizers: Any, vocabulary: _Vocabulary, words: str) -> Any:
    """Byte-level BPE."""
    merges, ids, steps = [], vocabulary.ids, tokenizers.pre_tokenizers
    for merge in vocabulary.items("merges", str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise vocabulary.corrupt(f"the merge {merge!r} is not of its tokens")
        merges.append((left, right))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=words in _LLAMA3))
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in _SPLITS[words]]
    backend.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _by_scores(tokenizers: Any, vocabulary: _Vocabulary) -> Any:
    """SentencePiece's BPE, which always joins the neighbours that make the token of the best score."""
    tokens, ids, scores = vocabulary.tokens, vocabulary.ids, vocabulary.items("scores", float, len(vocabulary.tokens))
    best = [
        tokens[n]
        for n in sorted(range(len(tokens)), key=lambda n: -scores[n])
        if vocabulary.types[n] == TokenType.NORMAL
    ]
    merges = [(x[:cut], x[cut:]) for x in best for cut in range(1, len(x)) if x[:cut] in ids and x[cut:] in ids]
    unknown = tokens[vocabulary.types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in vocabulary.types else None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    before = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", True):
        before, after = [normalizers.Prepend(_SPACE), *before], [*after, decoders.Strip(" ", 1, 0)]
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend
