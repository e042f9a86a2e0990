"""Agent traces under Qwen3's template, which drops earlier reasoning and so makes a row of each turn."""

import collections
import functools
import random

import torch

import collatekit
from tests.chat.support import assistant, system, tokenizer_for, user
from tests.support import paragraphs
from tests.unpadding.support import build


@functools.cache
def agent_traces(count=64, turns=8, seed=0):
    draw, words = random.Random(seed), [word for word in " ".join(paragraphs()[:200]).split() if word.isalpha()]

    def text(most):
        return " ".join(draw.choices(words, k=draw.randint(most // 8, most)))

    records, prompt = [], system(text(80))
    for _ in range(count):
        pairs = [(user(text(60)), assistant(text(40), reasoning_content=text(60))) for _ in range(turns)]
        records.append({"messages": [prompt, *(message for pair in pairs for message in pair)]})
    return collatekit.tokenize_chats(records, tokenizer_for("qwen3"), record_column="record")


def tokens_computed(packed):
    """In one epoch of a real model, with one row in a batch."""
    model = build(vocab_size=720, num_hidden_layers=1)
    handle, collator = collatekit.unpad(model), collatekit.DataCollatorForCausalLM(tokenizer_for("qwen3"), model=model)
    with torch.no_grad():
        for row in packed:
            model.model(**{name: value for name, value in collator([row]).items() if name != "labels"})
    return handle.tokens_computed


def sizes_of_trees(rows):
    """Each distinct prefix is one token of the tree, however short it is."""
    trees = collections.defaultdict(dict)
    for row in rows:
        node, tree = 0, trees[row["record"]]
        for token in row["input_ids"]:
            node = tree.setdefault((node, token), len(tree) + 1)
    return list(map(len, trees.values()))
