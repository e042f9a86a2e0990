"""Runs on collatekit here, and on the real transformers in another process."""

import functools
import importlib

from tests.support import described


@functools.cache
def load(library, name):
    module = importlib.import_module(library)
    return (module.AutoTokenizer if library == "transformers" else module.PreTrainedTokenizerFast).from_pretrained(name)


def facts(library, name):
    tokenizer = load(library, name)
    return tokenizer.special_tokens_map, sorted(tokenizer.all_special_ids), len(tokenizer), tokenizer.model_max_length


def encoded(library, name, args, options):
    tokenizer = load(library, name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(*args, **options)
    texts = [tokenizer.decode(batch["input_ids"], skip_special_tokens=skip) for skip in (False, True)]
    return described(batch), list(batch), texts


def alignment(library, name, texts, pairs):
    batch = load(library, name)(texts, pairs)
    answers = [batch.n_sequences]
    for row in range(len(texts)):
        answers += [batch.tokens(row), batch.word_ids(row), batch.sequence_ids(row)]
        for index, (word, sequence) in enumerate(zip(batch.word_ids(row), batch.sequence_ids(row), strict=True)):
            answers += [getattr(batch, f"token_to_{what}")(row, index) for what in ("word", "chars", "sequence")]
            if word is not None:
                answers += [batch.word_to_tokens(row, word, sequence), batch.word_to_chars(row, word, sequence)]
        for index in range(len(texts[row])):
            answers += [batch.char_to_token(row, index), batch.char_to_word(row, index)]
    return [(type(answer).__name__, list(answer) if isinstance(answer, tuple) else answer) for answer in answers]


def converted(library, data, framework, prepend):
    return described(importlib.import_module(library).BatchEncoding(data, None, framework, prepend))
