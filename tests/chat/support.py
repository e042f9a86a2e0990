"""The templates that trl installs, tokenizers for them, and conversations."""

import functools
import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

from tests.support import paragraphs

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

# The models' own tokenizers are not at hand, so whatever looks like a control token in a template becomes one.
CONTROL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|assistant)>|\u3008\|EOS\|\u3009"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


@functools.cache
def _trained(kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind != "bytes"))
    texts = [*paragraphs()[:200], *["user\n\nassistant\n\n\nsystem  model \n"] * 50]
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=kind)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme=kind)
        alphabet = [*map(chr, range(32, 127)), "\n", "é"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def tokenizer_with(template, kind="bytes"):
    """A small BPE tokenizer. `kind` is "bytes", or where SentencePiece adds its space: "first" or "always"."""
    backend = tokenizers.Tokenizer.from_str(_trained(kind))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokens = set(CONTROL_TOKEN.findall(template))
    if re.search(r"""['"]<\|['"] *[+~]""", template):  # the template builds them from the roles' names
        tokens |= {"<|system|>", "<|user|>", "<|assistant|>"}
    tokenizer.add_tokens(sorted(tokens), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@functools.cache
def tokenizer_for(name, kind="bytes"):
    return tokenizer_with(source(name), kind)


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def call(name, id=None, **arguments):
    return ({"id": id} if id else {}) | {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


PLAIN = [
    user("Name a colour."),
    assistant("Teal is one."),
    user("And a fruit?"),
    assistant("A quince."),
    user("And a bird?"),
    assistant("The wren."),
]
THOUGHTS = {1: "Blue or green.", 3: "Something yellow.", 5: "A small one."}
REASONED = [one | {"reasoning_content": THOUGHTS[at]} if at in THOUGHTS else one for at, one in enumerate(PLAIN)]
TOOLS = [tool("get_weather", city="string")]
WITH_CALL = [
    user("Is it warm there?"),
    assistant("", tool_calls=[call("get_weather", "call00001", city="Oslo")]),
    {"role": "tool", "name": "get_weather", "tool_call_id": "call00001", "content": "Nine degrees"},
    assistant("No, it is cool."),
    user("Thank you."),
    assistant("Any time."),
]


def scored_spans(rows):
    """The ids before each run of scored tokens, and the run."""
    spans = []
    for row in rows:
        ids, labels = list(row["input_ids"]), list(row["labels"])
        assert len(ids) == len(labels) and all(label in (-100, one) for one, label in zip(ids, labels, strict=True))
        flags = "".join("01"[label != -100] for label in labels)
        spans += [(ids[: run.start()], ids[run.start() : run.end()]) for run in re.finditer("1+", flags)]
    return spans


def scored_texts(rows, tokenizer):
    return [tokenizer.decode(answer) for _, answer in scored_spans(rows)]


def prompt_ids(tokenizer, messages, **kwargs):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **kwargs)
