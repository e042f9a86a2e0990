"""Tiny models, batches, and the comparison of a call with and without `unpad`."""

import copy

import numpy as np
import pytest
import torch
import transformers

import collatekit

IS_4X = transformers.__version__.startswith("4.")
CACHE = (
    "cache" if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__annotations__ else "past_key_values"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")

_SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_ENCODER = {"num_attention_heads": 4, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_LAYERS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_SETTINGS = {
    "albert": _ENCODER | {"embedding_size": 16, "classifier_dropout_prob": 0.0},
    "bert": _ENCODER | {"max_position_embeddings": 64},
    "bloom": {"n_head": 4},
    "fnet": {"hidden_dropout_prob": 0.0},
    "gemma2": _ATTENTION | _LAYERS | {"attn_implementation": "eager"},
    "gemma3_text": _ATTENTION | _LAYERS,
    "gpt2": {"n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "lfm2": _ATTENTION | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "mamba": {"state_size": 4},
    "mistral": _ATTENTION | {"sliding_window": 6},
    "mixtral": _ATTENTION | {"num_local_experts": 4, "router_aux_loss_coef": 1.0},
    "modernbert": {"num_attention_heads": 4, "local_attention": 12, "cls_token_id": 2, "sep_token_id": 3},
    "opt": {"num_attention_heads": 4, "ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "roberta": _ENCODER | {"pad_token_id": 1},
}
_ENCODERS = ("albert", "bert", "fnet", "modernbert", "roberta")


def build(name="llama", head=None, **settings):
    """A model in training mode, without dropout. Its weights are large enough to show a wrong mask."""
    settings = (
        {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3} | _SIZES | _SETTINGS.get(name, _ATTENTION) | settings
    )
    attention = settings.pop("attn_implementation", None)
    head = ("ForMaskedLM" if name in _ENCODERS else "ForCausalLM") if head is None else head
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.train()


def examples(lengths=(40, 7, 1, 23, 8), prefix=0, seed=0):
    """The examples begin with the same `prefix` tokens, and differ in the token after those."""
    draw = np.random.default_rng(seed)
    common = draw.integers(10, 100, prefix).tolist()
    return [[*common, 10 + index, *draw.integers(10, 100, size - 1).tolist()] for index, size in enumerate(lengths)]


def padded(rows=None, side="right", pad_id=0, labels=True):
    rows = examples() if rows is None else rows
    width = max(map(len, rows)) + 2 * (side == "both")
    ids, mask = torch.full((len(rows), width), pad_id), torch.zeros(len(rows), width, dtype=torch.int64)
    targets = torch.full_like(ids, -100)
    for index, row in enumerate(rows):
        start = {"right": 0, "left": width - len(row), "both": (width - len(row)) // 2}[side]
        ids[index, start : start + len(row)], mask[index, start : start + len(row)] = torch.tensor(row), 1
        targets[index, start + 1 : start + len(row)] = torch.tensor(row[1:])
    return {"input_ids": ids, "attention_mask": mask} | ({"labels": targets} if labels else {})


def packed(rows, start=0):
    positions = [start + place for row in rows for place in range(len(row))]
    ids = [token for row in rows for token in row]
    return {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}


class Recorder(torch.overrides.TorchFunctionMode):
    """Notes the arguments of each call of a function. Unlike a hook, it does not make `unpad` run the plain call."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is self.function:
            self.calls.append(args)
        return function(*args, **(kwargs or {}))


def moved(batch, device):
    return {name: value.to(device) for name, value in batch.items()}


def distance(found, expected):
    return float((found.detach().float() - expected.detach().float()).norm() / expected.detach().float().norm())


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    # An expert that only padding was sent to has a gradient of zeros in the plain call, and none under unpad.
    return torch.cat([(0 * weight if weight.grad is None else weight.grad).flatten() for weight in model.parameters()])


def real_logits(output, batch):
    mask = batch.get("attention_mask")
    is_by_token = mask is not None and mask.ndim == 2 and output.logits.ndim == 3
    # Prompt tuning puts its own tokens in front.
    return output.logits[:, -mask.shape[1] :][mask != 0] if is_by_token else output.logits


def assert_like_the_plain_call(model, batch, tolerance=2e-5, **options):
    """Returns the handle, whose counts are those of this one call."""

    def results():
        torch.manual_seed(1)
        output = model(**batch)
        assert output.logits.isfinite().all()
        return real_logits(output, batch), output.loss, gradient(model, output.loss)

    with collatekit.unpad(model, **options) as handle:
        found = results()
    for ours, theirs in zip(found, results(), strict=True):
        assert distance(ours, theirs) < tolerance
    return handle


def assert_like_each_example_alone(model, rows, batch, tolerance=2e-5):
    def results(model, batches):
        logits = torch.cat([model(**moved(one, model.device)).logits.flatten(0, 1) for one in batches])
        return logits, gradient(model, logits.float().logsumexp(1).square().mean())

    expected = results(copy.deepcopy(model), [{"input_ids": torch.tensor([row])} for row in rows])
    handle = collatekit.unpad(model)
    for ours, theirs in zip(results(model, [batch]), expected, strict=True):
        assert distance(ours, theirs) < tolerance
    return handle
