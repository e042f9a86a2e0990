"""`unpad`: the body of a model computes only the tokens of a batch. Importing this package does not import torch.

```text
patch.py     finds the body, and replaces its `forward`
dispatch.py  decides what to do with each call
call.py      reads the call's arguments, and finds its examples
trial.py     finds the best mode that is exact on this model
modes.py     lays the examples out anew, and runs the body
outputs.py   puts the hidden states back into the batch's cells
```
"""

from ..backends import imported_backend
from .handle import ATTRIBUTE, UnpadHandle
from .patch import find_model
from .patch import switched_off as switched_off


def unpad(model: object, *, share_prefixes: bool = True) -> UnpadHandle:
    """Change a torch model of transformers in place, so that it computes no padding, and a shared prompt only once.

    At real tokens, the outputs, the loss and the gradients of a padded batch stay those of the plain call. Those of
    packed rows, whose `position_ids` restart, are those of each example alone. Cells of padding hold finite values
    that mean nothing. At its first call, the model is tried on a few short examples to find a mode that is exact.

    Args:
        model: The model, or a module that holds it, such as a PEFT model or a `SentenceTransformer`.
        share_prefixes: Whether a causal model computes a prefix that several examples have only once. Under dropout,
            those examples then share the noise of the prefix.

    Returns:
        A handle that counts the tokens and can undo the change. A second call returns the same handle.

    Example:
        >>> import collatekit, torch, transformers
        >>> config = transformers.LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> model = transformers.LlamaForCausalLM(config)
        >>> handle = collatekit.unpad(model)
        >>> ids = torch.tensor([[5, 6, 7, 8], [9, 0, 0, 0]])
        >>> model(input_ids=ids, attention_mask=ids != 0).logits.shape
        torch.Size([2, 4, 50])
        >>> handle.mode, handle.tokens_given, handle.tokens_computed
        ('shared', 8, 5)
    """
    if not _is_torch_model(model):
        raise TypeError(f"unpad takes a torch model of transformers, but it got a {type(model).__name__}.")
    from .dispatch import Dispatcher

    found = find_model(model)
    handle = handle_of(found) or Dispatcher(found).handle
    handle._share_prefixes = share_prefixes
    return handle


def handle_of(model: object) -> UnpadHandle | None:
    """The handle of a model that is unpadded, and `None` for anything else."""
    modules = model.modules() if _is_torch_model(model) else ()  # type: ignore[attr-defined]
    return next((vars(module)[ATTRIBUTE] for module in modules if ATTRIBUTE in vars(module)), None)


def _is_torch_model(model: object) -> bool:
    torch = imported_backend("pt")
    return torch is not None and torch.is_model(model)
