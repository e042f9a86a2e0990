"""One rank of the test of `unpad` under DDP and FSDP2. In each step, the ranks take different routes."""

import datetime
import json
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import collatekit
from tests.unpadding.support import build, distance, examples, padded


def batches(model):
    uneven, full = padded(examples((40, 3, 2, 21), prefix=17)), padded(examples((9, 9)))
    square = padded(examples((5, 5))) | {"attention_mask": torch.ones(2, 1, 5, 5, dtype=torch.bool).tril()}
    other = square if model.config.model_type == "llama" else full
    typed = uneven | ({"token_type_ids": uneven["attention_mask"]} if model.config.model_type == "bert" else {})
    return [(other, uneven), (typed, full), (uneven, padded())]


def parallel(engine, name, variant=None):
    model = build(name)
    if engine == "ddp":
        if variant == "reentrant":
            model.gradient_checkpointing_enable({"use_reentrant": True})
        return torch.nn.parallel.DistributedDataParallel(model)
    units = list(model.bert.encoder.layer if name == "bert" else model.model.layers)
    if variant == "body":
        units += [model.model.embed_tokens, model.model]
    for unit in (*units, model):
        fully_shard(unit, reshard_after_forward=variant != "kept")
    return model


def train(model):
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []
    for by_rank in batches(getattr(model, "module", model)):
        loss = model(**by_rank[distributed.get_rank()]).loss
        loss.backward()
        gradients = (weight.grad for weight in model.parameters())
        whole = [gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient for gradient in gradients]
        results += [loss, torch.cat([gradient.flatten() for gradient in whole])]
        optimizer.step()
        optimizer.zero_grad()
    return results


def compare(case):
    expected, model = train(parallel(*case.split())), parallel(*case.split())
    handle = collatekit.unpad(model)
    error = max(map(distance, train(model), expected))
    return handle.mode, error, handle.tokens_given - handle.tokens_computed


CASES = ["ddp llama", "ddp mamba", "ddp mamba reentrant", "fsdp2 llama", "fsdp2 llama body", "fsdp2 mixtral kept"]
CASES += ["fsdp2 bert", "fsdp2 lfm2"]

distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=180))
Path(sys.argv[1], str(distributed.get_rank())).write_text(json.dumps({case: compare(case) for case in CASES}))
distributed.barrier()
distributed.destroy_process_group()
