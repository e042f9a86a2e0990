"""Small tokenizers, real text and batch comparisons. The reference processes import this too, so not collatekit."""

import functools
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

FRAMEWORKS = ["pt", "tf", "np", "jax"]
BERT, ROBERTA, GPT2, T5, XLMR = (
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
)

PAD, UNK, CLS, SEP, MASK = range(5)
VOCABULARY_SIZE = 100
FIRST_PIECE = 70  # ids from here on are spelled "##..."
ROLES = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}


def tiny_tokenizer(library, **settings):
    """A WordPiece tokenizer of `library`, which is collatekit or transformers."""
    words = [f"w{index}" if index < FIRST_PIECE else f"##p{index}" for index in range(len(ROLES), VOCABULARY_SIZE)]
    vocabulary = {token: index for index, token in enumerate([*ROLES.values(), *words])}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    backend.decoder = decoders.WordPiece()
    settings = ROLES | {"model_input_names": ["input_ids", "attention_mask"]} | settings
    given = {name: value for name, value in settings.items() if value is not None}
    return library.PreTrainedTokenizerFast(tokenizer_object=backend, **given)


@functools.cache
def paragraphs():
    """Distinct paragraphs of English, from Python's manual."""
    found = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
    return [text for text in dict.fromkeys(found) if len(text) > 150 and text.endswith(".")]


def random_rows(count, shortest=8, longest=40, seed=0):
    random = np.random.default_rng(seed)
    bodies = (random.integers(5, VOCABULARY_SIZE, random.integers(shortest, longest + 1)) for _ in range(count))
    return [{"input_ids": [CLS, *body.tolist(), SEP]} for body in bodies]


def rows_of(**columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def pack_by_hand(rows, by="seq_lengths"):
    """The rows as one, whose examples are told apart `by` that column."""
    packed = {name: [value for row in rows for value in row[name]] for name in rows[0]}
    lengths = [len(row["input_ids"]) for row in rows]
    return packed | {by: lengths if by == "seq_lengths" else [place for length in lengths for place in range(length)]}


def framework_of(value):
    package = type(value).__module__.partition(".")[0]
    return {"torch": "pt", "tensorflow": "tf", "numpy": "np", "jaxlib": "jax", "jax": "jax", "mlx": "mlx"}.get(package)


def tensor(values, framework, dtype=None):
    array = np.array(values, dtype)
    if framework == "pt":
        return __import__("torch").from_numpy(array)
    if framework == "tf":
        return __import__("tensorflow").constant(array)
    return __import__("jax").numpy.asarray(array) if framework == "jax" else array


def lists(value):
    """A batch or a value in plain Python."""
    if type(value) is list and set(map(type, value)) <= {int, float, bool}:  # Most lists are such, and long.
        return value.copy()
    if hasattr(value, "keys"):
        return {name: lists(column) for name, column in value.items()}
    if framework_of(value) or hasattr(value, "__torch_function__"):
        return lists(np.asarray(value).tolist())
    return [lists(item) for item in value] if isinstance(value, (list, tuple)) else value


def dtype_of(value):
    return np.asarray(value).dtype.name


def described(value):
    """All that parity is about: container types, keys, frameworks, dtypes, shapes and values."""
    if hasattr(value, "keys"):
        return type(value).__name__, {name: described(column) for name, column in value.items()}
    if framework_of(value):
        array = np.asarray(value)
        values = [described(item) for item in array] if array.dtype == object else array.tolist()
        return framework_of(value), array.dtype.name, array.shape, values
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [described(item) for item in value]
    return type(value).__name__, value


def unpadded(batch):
    """Each example's masked ids and labels."""
    columns = (lists(batch[name]) for name in ("input_ids", "labels", "attention_mask"))
    return [
        tuple(tuple(value for value, real in zip(column, mask, strict=True) if real) for column in (ids, labels))
        for ids, labels, mask in zip(*columns, strict=True)
    ]


def torchrun(ranks, module, *arguments, env=None):
    """On loopback."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = (env or {}) | {"GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo"))}
    return run_python(*launcher * (ranks > 1), "-m", module, *arguments, env=env, cwd=Path(__file__).parent.parent)


def run_python(*arguments, code=None, env=None, python=sys.executable, cwd=None, check=True):
    """Run a fresh interpreter, and fail with its output if it fails."""
    command = [str(python), *map(str, arguments), *(["-c", textwrap.dedent(code)] if code else [])]
    result = subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert not (check and result.returncode), result.stdout[-3000:] + result.stderr[-6000:]
    return result
