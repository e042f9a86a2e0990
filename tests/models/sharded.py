"""Runs on each rank: the trial on a model under FSDP2, and then a step."""

import torch
from torch.distributed.fsdp import fully_shard

from tests.models.support import PACKED, collator_for
from utils.sweep.tiny import tiny_model

torch.distributed.init_process_group("gloo")
for name in ("llama", "mpt"):  # Some forms raise on the second, in the middle of a forward pass.
    gradients = []
    for is_tried in (True, False):
        model = tiny_model("causal", name).train()
        collator = collator_for("causal", model=model)
        for layer in model.model.layers if name == "llama" else model.transformer.blocks:
            fully_shard(layer)
        fully_shard(model)
        if is_tried:
            assert collator_for("causal", model=model) == collator
        model(**collator(PACKED)).loss.backward()
        gradients.append(torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()]))
    assert torch.equal(*gradients)
print("same gradients")
torch.distributed.destroy_process_group()
