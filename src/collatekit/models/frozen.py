"""Parts of a user's torch model that are new, and that training will leave as they are."""

from collections.abc import Collection
from typing import Any

import torch

from .facts import body_of, has_language_head, models_in
from .runner import ModelRunner

_SAMPLED_ROWS = 4096
_UNTRAINED = 0.1  # of the usual distance between an embedding and the mean of all


def is_frozen(module: torch.nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())


def frozen_new_head(runner: ModelRunner) -> list[str]:
    """The names of the modules around the body, if all are frozen and the checkpoint was saved with another head."""
    [model] = models_in(runner.model)
    saved_as = getattr(model.config, "architectures", None) or ()
    if any(kind.__name__ in saved_as for kind in type(model).__mro__):
        return []
    parts = {name: part for name, part in model.named_children() if part is not body_of(model)}
    heads = {name: part for name, part in parts.items() if list(part.parameters())}
    return list(heads) if all(map(is_frozen, heads.values())) else []


def frozen_embeddings(runner: ModelRunner) -> list[str]:
    """The names of a language model's embeddings and of its head, if one of them is frozen."""
    for model in filter(has_language_head, models_in(runner.model)):
        language_model: Any = model
        tables = language_model.get_input_embeddings(), language_model.get_output_embeddings()
        if any(map(is_frozen, tables)):
            return [name.rpartition(".")[2] for name, module in model.named_modules() if module in tables]
    return []


def untrained_tokens(runner: ModelRunner, ids: Collection[int]) -> list[int]:
    """Those of the ids whose embedding is still zero, or the mean that `resize_token_embeddings` gives it."""
    table = getattr(runner.embeddings, "weight", None)
    if table is None or table.is_meta or not table.is_floating_point():
        return []
    padding = [getattr(module, "padding_idx", None) for module in runner.embeddings.modules()]  # also under an adapter
    kept = [index for index in ids if index < len(table) and index not in padding]
    sample, rows = table.detach()[:: max(len(table) // _SAMPLED_ROWS, 1)].float(), table.detach()[kept].float()
    usual = (sample - sample.mean(0)).norm(dim=1).median()
    is_untrained = torch.minimum((rows - sample.mean(0)).norm(dim=1), rows.norm(dim=1)) < _UNTRAINED * usual
    return [index for index, is_new in zip(kept, is_untrained.tolist(), strict=True) if is_new]
