"""One call of the body, with all that is around it: the model, its callers, and what earlier calls have shown."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..backends.torch import IdsForSharing
from ..models.facts import read_config, rescaling_position, text_config
from ..models.later_adapters import AdapterWatch
from . import compiling
from .attention_table import attention_function
from .callers import Caller
from .inventory import splits_sequences
from .model_call import LABELS, ModelCall, ModelForward, RunPlain
from .patch import Patch


@dataclasses.dataclass
class History:
    checks: Iterator[int] = dataclasses.field(default_factory=itertools.count)  # of a gradient at padding
    texts: set[str] = dataclasses.field(default_factory=set)  # those that keywords had in a trial
    has_laid_out: bool = False
    cache_was_used: bool = False
    ran_plain_without_gradients: bool = False  # while dropout was active
    adapter_watch: AdapterWatch | None = None


class BodyCall(ModelCall):
    """`media` holds the inputs that only the body's own code understands. They are not among the `arguments`."""

    kinds_of_input: Hashable = ()  # all that a trial depends on, and that the arguments do not show

    def __init__(
        self,
        patch: Patch,
        history: History,
        arguments: dict[str, object],
        callers: Sequence[Caller],
        media: Mapping[str, Any] | None = None,
    ) -> None:
        self.patch, self.history, self.callers, self.media = patch, history, callers, media or {}
        self.handle, self.inventory = patch.handle, patch.inventory()
        self.heads = [caller for caller in callers if caller.patch.takes_a_batch]
        of_heads = {name: value for caller in self.heads for name, value in caller.call.arguments.items()}
        if arguments.get("use_cache") and self.heads and "use_cache" not in of_heads:
            del arguments["use_cache"]  # Some heads fill in `config.use_cache`. Their caller has not asked for a cache.
        super().__init__(patch.module, arguments, {**of_heads, **self.media})
        self.has_labels = any(name in of_heads for name in LABELS)
        self.must_share = isinstance(arguments.get("input_ids"), IdsForSharing)
        self.padding_is_ignored = self.handle._padding_is_ignored
        self.noise = self.inventory.active_noise(self.module)
        self.noisy_embeddings = self.inventory.noisy_embeddings() if "input_ids" in arguments else None
        self.is_compiled = compiling.is_compiled() or self.inventory.has_compiled_layers

    def check_kind(self) -> None:
        """Raise for a call that runs plain on any model, whatever its examples are."""
        if self.has_cache or self.arguments.get("use_cache"):
            raise RunPlain("the call passes or asks for a cache")
        if self.asks_for("output_attentions"):
            raise RunPlain("the call asks for output_attentions")
        if self.patch.is_replica:
            raise RunPlain("the model runs under DataParallel", "Start one process for each GPU, with torchrun.")
        if self.splits_sequences():
            raise RunPlain("each rank has only a part of each row, under context or sequence parallelism")
        if (module := self.inventory.unknown_hook()) is not None:
            raise RunPlain(f"a hook on {module} may rely on where each token is in the batch")
        if self.has_own_mask:
            raise RunPlain("the call has its own square attention mask")
        if not self.size:
            raise RunPlain("the call has no rows of tokens")
        for name in LABELS:
            if name in self.arguments and self.patch.may_read(name):
                raise RunPlain(f"the body may read {name!r}, which cannot be moved with the tokens")
        if self.noisy_embeddings is not None and compiling.is_compiled() and not self.is_packed:
            raise RunPlain("NEFTune adds its noise inside the compiled model")

    @property
    def keywords(self) -> dict[str, bool]:
        """Those that make the body return a `ModelOutput` and no cache."""
        parameters = self.patch.parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        takes_cache = "use_cache" in parameters or (takes_any and hasattr(text_config(self.config), "use_cache"))
        return {"return_dict": True} | ({"use_cache": False} if takes_cache else {})

    def for_trial(self, forward: ModelForward, embeddings: nn.Module) -> ModelForward:
        """The `forward` of a twin, as a function that takes the batches of a trial."""
        return forward

    @property
    def shares_prefixes(self) -> bool:
        return not self.noise if self.handle._share_prefixes is None else self.handle._share_prefixes

    def splits_sequences(self) -> bool:
        return splits_sequences(attention_function(getattr(text_config(self.config), "_attn_implementation", None)))

    def is_precise(self) -> bool:
        return not torch.is_autocast_enabled(self.device.type) and self.inventory.first_weight().element_size() > 2

    def is_trained(self) -> bool:
        around = (caller.patch.inventory(self.module) for caller in self.callers)
        return self.inventory.is_trained() or any(inventory.is_trained() for inventory in around)

    def is_training_step(self) -> bool:
        """Checkpointing and GradCache repeat a pass with gradients. Under dropout, both passes need the same layout."""
        if self.noise and not torch.is_grad_enabled():
            self.history.ran_plain_without_gradients = True
        is_repeated = bool(self.noise) and self.history.ran_plain_without_gradients
        return self.module.training and torch.is_grad_enabled() and not is_repeated

    def is_like_a_trial(self) -> bool:
        """Whether a trial on short rows shows what the body does with this call as it is."""
        is_odd = self.has_cache or self.has_edges_that_disagree
        return not is_odd and self.fits_trial_width() and not self.rescales_positions()

    def fits_trial_width(self) -> bool:
        """Some models treat a token by its column, but only in rows that are wider than those of the trial."""
        widest = read_config(self.config, "").widest
        return widest is None or self.shape[1] <= widest

    def rescales_positions(self) -> bool:
        limit = rescaling_position(self.config)
        return limit is not None and self.largest_position() >= limit

    def largest_position(self) -> int:
        return self.shape[1] - 1 if self.positions is None else int(self.positions.max())
