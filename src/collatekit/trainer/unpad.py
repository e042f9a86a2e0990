"""`unpad`, for a model or for all models of a trainer."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..models.facts import is_instance, is_model, is_module, is_peft_wrapper, without_engine
from ..unpadding import unpad_module
from ..unpadding.handle import UnpadHandle
from .fitting import prepare_trainer

if TYPE_CHECKING:
    from transformers import Trainer

_MOST_MODELS = 64


def unpad(model: object, *, share_prefixes: bool | None = None, padding_is_ignored: bool | None = None) -> UnpadHandle:
    """Change a torch model of transformers in place, so that it computes only what the loss reads, and only once.

    The body skips padding and computes a shared prompt once. In training, the head of a language model runs only on
    tokens that have a label. At real tokens, the outputs, the loss and the gradients of a padded batch stay those of
    the plain call. Those of packed rows are those of each example alone. A call runs as it is unless that is known to
    be safe, and the handle then says why.

    Args:
        model: The model, or a module that holds it, such as a PEFT model or a `SentenceTransformer`. It may also be a
            `Trainer`. Then its model is unpadded, with any reference or teacher model, and any that `model_init` makes.
        share_prefixes: Whether a causal model computes a prefix that several examples have only once. By default it
            does unless dropout is active. With `True` it always does, and those examples share the prefix's noise.
        padding_is_ignored: Pass `True` if your code never reads the outputs at padding. Then padding is also skipped
            where nothing else shows that, as when you pool the hidden states of a bare encoder yourself.

    Returns:
        A handle that counts the tokens and can undo the change. A second call returns the same handle, and keeps the
        options that it does not name.

    Example:
        >>> import collatekit, torch, transformers
        >>> config = transformers.LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> model = transformers.LlamaForCausalLM(config)
        >>> handle = collatekit.unpad(model)
        >>> ids = torch.tensor([[5] * 30, [9] * 4 + [0] * 26])
        >>> model(input_ids=ids, attention_mask=ids != 0).logits.shape
        torch.Size([2, 30, 50])
        >>> handle.mode, handle.tokens_given, handle.tokens_computed
        ('shared', 60, 34)
    """
    is_trainer = is_instance(model, "transformers.trainer", "Trainer")
    handles = _unpad_trainer(model) if is_trainer else [unpad_module(model)]
    for handle in handles:
        if share_prefixes is not None:
            handle._share_prefixes = bool(share_prefixes)
        if padding_is_ignored is not None:
            handle._padding_is_ignored = bool(padding_is_ignored)
    return handles[0]


def _unpad_trainer(trainer: "Trainer") -> list[UnpadHandle]:
    """The first handle is that of the trained model. Removing it undoes everything."""
    handle = unpad_module(trainer.model)
    # Subclasses keep a reference or a teacher under names of their own.
    modules = [without_engine(item) for value in vars(trainer).values() for item in _items(value) if is_module(item)]
    found = (unpad_module(module) for module in modules if is_model(module) or is_peft_wrapper(module))
    others = [other for other in dict.fromkeys(found) if other is not handle]
    handle._changes.update(others)
    if trainer.model_init is not None and not isinstance(trainer.model_init, _UnpaddingInit):
        trainer.model_init = _UnpaddingInit(trainer.model_init)
    if trainer.model_init is not None:
        trainer.model_init.handle = handle
        handle._changes.add(trainer.model_init)
    prepare_trainer(trainer)
    return [handle, *others]


def _items(value: object) -> Iterable[object]:
    """A short list or dict may hold several teachers. A long one is data."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
    return itertools.islice(items, _MOST_MODELS)


class _UnpaddingInit:
    """`Trainer` makes a new model for each run. Each gets the one handle, until that is removed."""

    def __init__(self, model_init: Callable[..., object]) -> None:
        self._model_init = model_init
        self.handle: UnpadHandle | None = None
        functools.update_wrapper(self, model_init, updated=())  # `Trainer` counts its arguments.

    def remove(self) -> None:
        self.handle = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        model = self._model_init(*args, **kwargs)
        if model is not None and self.handle is not None:
            unpad_module(model, self.handle)
        return model
