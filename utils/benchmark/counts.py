"""What a training step asks of its device, counted. The counts are the same on any machine.

The floor of a step is the body on each distinct token, and the head on each scored token.
"""

import collections
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import collatekit

from .tables import table
from .training_data import Draw, Example, Kind, padded

aten = torch.ops.aten
LAYERS, SHRINK = 2, 8
_FIRST_STEPS = 5  # They hold the trial, and the checks that wait for their result.
# The products with weights. Those of attention itself do not grow with the number of tokens alone.
_PRODUCTS = {aten.mm: aten.mm, aten.addmm: aten.addmm, aten.addmm_: aten.addmm}
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Counter(TorchDispatchMode):
    """Counts the operations of torch as a GPU would get them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # We count what the subclass makes of the call.
        kind, result = op.overloadpacket, op(*args, **kwargs or {})
        if kind in _PRODUCTS:
            self.counts["flops"] += flop_registry[_PRODUCTS[kind]](*args, out_val=result)
        if kind in _INDEXING:  # Only a boolean index waits.
            self.counts["waits"] += any(index is not None and index.dtype == torch.bool for index in args[1])
        elif "output_size" not in (kwargs or {}):
            self.counts["waits"] += any(tag in op.tags for tag in _READS)
        self.counts["copies"] += kind is aten.lift_fresh and result.numel() > 1  # The tensor was made from host data.
        self.counts["attention"] += kind in (aten._scaled_dot_product_flash_attention_for_cpu, aten._safe_softmax)
        return result

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """On a CPU, torch reads a tensor into a list or an array without an operation, so those methods count too."""

        def counted(read: Callable[..., object]) -> Callable[..., object]:
            def method(*args: object, **kwargs: object) -> object:
                self.counts["waits"] += 1
                return read(*args, **kwargs)

            return method

        methods: dict[str, Any] = {name: counted(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
        with mock.patch.multiple(torch.Tensor, **methods), self:
            yield


def build() -> Any:
    """A Llama whose head has a fifth of the weights that tokens are multiplied by."""
    sizes = {"hidden_size": 64, "intermediate_size": 272, "num_hidden_layers": LAYERS, "vocab_size": 504}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, **sizes)
    return transformers.LlamaForCausalLM(config).train()


def floor(model: Any, examples: list[Example]) -> int:
    """A weight costs a token two operations in the forward pass, and four in the backward pass."""
    tree: dict[tuple[int, int], int] = {}  # A token is distinct by its id and by the token before it in this tree.
    for example in examples:
        functools.reduce(lambda before, token: tree.setdefault((before, token), len(tree)), example.ids, -1)
    body = sum(layer.weight.numel() for layer in model.model.modules() if isinstance(layer, torch.nn.Linear))
    distinct, scored = len(tree), sum(len(example.answer) for example in examples)
    return int(6 * (body * distinct + model.lm_head.weight.numel() * scored))


def _first_batches() -> list[list[Example]]:
    draw = Draw(shrink=16)
    return [draw.pairs() for _ in range(_FIRST_STEPS)]


def count_step(examples: list[Example], unpads: bool) -> Mapping[str, int]:
    """The counts of a forward and a backward pass."""
    model, counter, batch = build(), Counter(), padded(examples)
    with collatekit.unpad(model) if unpads else contextlib.nullcontext():
        for earlier in _first_batches():
            model(**padded(earlier)).loss.backward()
        with counter.counting():
            model(**batch).loss.backward()
    return counter.counts


def count_trainers_step(examples: list[Example], unpads: bool) -> Mapping[str, int]:
    """The same under `Trainer` in bfloat16, where accelerate converts each output to float32."""
    batches, counter = [*_first_batches(), examples], Counter()

    class Counted(transformers.Trainer):  # type: ignore[misc]
        def training_step(self, *args: object, **kwargs: object) -> object:
            with counter.counting() if self.state.global_step == _FIRST_STEPS else contextlib.nullcontext():
                return super().training_step(*args, **kwargs)

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True, "train_sampling_strategy": "sequential"}
        args = transformers.TrainingArguments(folder, 1, num_train_epochs=1, bf16=True, **quiet)
        trainer = Counted(build(), args, lambda rows: padded(rows[0]), batches)
        trainer.remove_callback(transformers.PrinterCallback)
        with collatekit.unpad(trainer) if unpads else contextlib.nullcontext():
            trainer.train()
    return counter.counts


def work_over_the_floor(kind: Kind, unpads: bool, under_trainer: bool = False) -> float:
    examples = kind(Draw(SHRINK))
    return (count_trainers_step if under_trainer else count_step)(examples, unpads)["flops"] / floor(build(), examples)


def count_on_an_accelerator(examples: list[Example], unpads: bool) -> Mapping[str, int]:
    """The CPU takes an accelerator's route, in the form that has no kernel for variable lengths."""
    with mock.patch("collatekit.unpadding.device.is_accelerator", return_value=True):
        return count_step(examples, unpads)


def report() -> str:
    few, many = (
        [count_on_an_accelerator(Draw(SHRINK).chats(size), unpads) for unpads in (False, True)] for size in (8, 64)
    )
    rows = [
        ["Waits for the device", *(str(counts["waits"]) for counts in few)],
        ["Copies of indices to the device", *(str(counts["copies"]) for counts in few)],
        ["Calls of attention in a layer, for 8 examples", *(str(counts["attention"] // LAYERS) for counts in few)],
        ["The same, for 64 examples", *(str(counts["attention"] // LAYERS) for counts in many)],
    ]
    return table(["In a training step", "Plain", "With `unpad`"], rows)
