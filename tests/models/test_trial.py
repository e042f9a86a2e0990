"""Packed batches on real tiny models, against each example alone."""

import copy
import pickle
import random
import weakref

import numpy as np
import peft
import pytest
import torch

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from collatekit import DataCollatorForLanguageModeling as Masking
from tests.models.support import PACKED, ROWS, TOKENIZER, assert_trains_as_alone, collator_for
from tests.support import lists, run_python, tiny_tokenizer
from utils.releases import ROOT, environment
from utils.sweep.tiny import tiny_model

FORMS = {
    **{
        ("causal", name): "positions" for name in ("llama", "qwen3", "mistral", "gemma3_text", "gpt2", "opt", "mixtral")
    },
    **{("masked", name): "positions" for name in ("bert", "roberta")},
    **{("masked", name): "mask" for name in ("distilbert", "albert", "mpnet")},
    ("causal", "mpt"): "mask",
    ("masked", "modernbert"): "layer_masks",
    ("causal", "deepseek_v32"): "flash",
}
CASES = [(*key, attention) for key in FORMS for attention in ("eager", "sdpa")]
CASES = [case for case in CASES if case[1:] not in (("mpnet", "sdpa"), ("mpt", "sdpa"))]


@pytest.mark.parametrize(("kind", "name", "attention"), CASES)
def test_loss_and_gradients_are_those_of_each_example_alone(kind, name, attention):
    model = tiny_model(kind, name, attention)
    collator = collator_for(kind, model=model, pad_to_multiple_of=16)
    assert collator.attention == FORMS[kind, name]
    assert_trains_as_alone(model, kind, collator(PACKED))
    collator.padding_free = True
    batch = pickle.loads(pickle.dumps(collator))(ROWS)
    assert batch["input_ids"].shape[0] == 1 and batch["input_ids"].shape[1] % 16 == 0
    assert_trains_as_alone(model, kind, batch)


def test_the_check_fails_for_a_form_that_the_model_ignores():
    batch = Causal(TOKENIZER, padding_free=True, attention="flash")(ROWS)
    with pytest.raises(AssertionError):
        assert_trains_as_alone(tiny_model("causal", "llama"), "causal", batch)


@pytest.mark.parametrize(
    ("kind", "name", "options", "keys"),
    [
        ("causal", "llama", {"attention": "positions"}, {"use_cache"}),
        ("causal", "llama", {"attention": "mask"}, {"attention_mask"}),
        ("causal", "mistral", {"attention": "mask", "model": "meta"}, {"attention_mask"}),
        ("causal", "gemma3_text", {"attention": "layer_masks", "model": "meta"}, {"attention_mask"}),
        ("masked", "roberta", {"attention": "positions", "position_ids_start": 2}, set()),
        ("masked", "modernbert", {"attention": "layer_masks", "model": "meta"}, {"attention_mask"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has not been tried")
def test_a_form_that_is_named(kind, name, options, keys):
    model = tiny_model(kind, name)
    options = options | ({"model": copy.deepcopy(model).to("meta")} if "model" in options else {})
    batch = collator_for(kind, **options)(PACKED)
    assert batch.keys() == {"input_ids", "labels", "position_ids", *keys}
    assert_trains_as_alone(model, kind, batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("causal", name) for name in ("bloom", "mamba", "lfm2", "qwen3_next", "blenderbot-small", "rwkv")]
    + [("masked", name) for name in ("deberta-v2", "big_bird", "bart")],
)
def test_a_model_that_leaks_is_refused_in_any_precision(monkeypatch, kind, name, dtype):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # the small weights that blur a leak most
    model = tiny_model(kind, name).to(dtype)
    message = f"{type(model).__name__} cannot be packed: .*TokenBudgetSampler"
    with pytest.raises(ValueError, match=message):
        collator_for(kind, model=model, padding_free=True)
    collator = collator_for(kind, model=model)
    assert len(collator(ROWS)["input_ids"]) == len(ROWS)
    with pytest.raises(ValueError, match=message):
        collator(PACKED)


def test_the_layers_decide_and_not_the_model_type():
    model = tiny_model("causal", "lfm2", layer_types=["full_attention"] * 4)
    assert Causal(TOKENIZER, model=model).attention == "positions"


@pytest.mark.parametrize(("kind", "name"), [key for key in FORMS if key[1] != "deepseek_v32"])
def test_bfloat16_gets_the_same_form(kind, name):
    model = tiny_model(kind, name).bfloat16()
    collator = collator_for(kind, model=model)
    assert collator.attention == FORMS[kind, name] and model(**collator(PACKED)).loss.isfinite()


class Faint(torch.nn.Module):
    """Exact attention by positions, and a `leak` that is far below any tolerance. `jitter` is rounding's stand-in."""

    def __init__(self, leak, jitter):
        super().__init__()
        self.inner, self.leak, self.jitter = tiny_model("causal", "llama"), leak, jitter
        self.get_input_embeddings, self.config = self.inner.get_input_embeddings, self.inner.config

    def forward(self, input_ids, **inputs):
        embedded = self.get_input_embeddings()(input_ids)
        logits = self.inner(inputs_embeds=embedded, **inputs).logits
        return logits + self.leak * embedded.cumsum(1)[..., :1] + self.jitter * (input_ids.sum() % 7)


@pytest.mark.parametrize(("leak", "jitter", "form"), [(1e-5, 0, "refused"), (0, 1e-7, "positions")])
def test_the_faintest_leak_is_told_from_rounding(leak, jitter, form):
    assert Causal(TOKENIZER, model=Faint(leak, jitter)).attention == form


def test_a_model_that_cannot_run_or_is_no_torch_model_gets_advice():
    with pytest.raises(ValueError, match=r'cannot run here.*attention="positions"'):
        Causal(TOKENIZER, padding_free=True, model=tiny_model("causal", "llama").to("meta"))(ROWS)
    with pytest.raises(ValueError, match="no token affects another"):
        Masking(TOKENIZER, padding_free=True, model=tiny_model("masked", "mra"))(ROWS)  # which needs a CUDA kernel
    with pytest.raises(ValueError, match='attention="segments"'):
        Causal(TOKENIZER, model="gpt2")
    with pytest.raises(ValueError, match="counts from 2"):
        Masking(TOKENIZER, model=tiny_model("masked", "roberta"), position_ids_start=1)


def test_rows_wider_than_a_models_chunks_are_refused():
    collator = Causal(TOKENIZER, padding_free=True, model=tiny_model("causal", "llama4_text", attention_chunk_size=32))
    collator(ROWS[:1])
    with pytest.raises(ValueError, match="exact only up to 32"):
        collator(ROWS)


def test_the_trial_leaves_no_trace():
    model = tiny_model("causal", "gpt2").train()
    model.transformer.h[0].eval()
    model.register_buffer("calls", torch.zeros(()))
    passes = []

    def disturb(module, inputs):
        passes.append((random.random(), np.random.rand(), torch.rand(1), module.calls.add_(1)))

    model.register_forward_pre_hook(disturb)
    model(**Causal(TOKENIZER)(ROWS)).loss.backward()

    def state():
        tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters()), torch.get_rng_state()]
        return (
            lists(tensors),
            [module.training for module in model.modules()],
            random.getstate(),
            str(np.random.get_state()),
        )

    before = state()
    collator = Causal(TOKENIZER, padding_free=True, model=model)
    assert state() == before and len(passes) <= 1 + 10
    reference = weakref.ref(model)
    model = None
    assert reference() is None and collator.model is None
    assert len(pickle.dumps(collator)) < len(pickle.dumps(TOKENIZER)) + 1000


@pytest.mark.parametrize(
    "wrap", [torch.compile, lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))]
)
def test_wrappers(wrap):
    model = wrap(tiny_model("causal", "llama"))
    with torch.compiler.set_stance("fail_on_recompile"):
        batch = Causal(TOKENIZER, padding_free=True, model=model)(ROWS)
    with torch.compiler.set_stance("force_eager"):
        assert_trains_as_alone(model, "causal", batch)


@pytest.mark.parametrize(("kind", "name"), [("causal", "gpt2"), ("causal", "bloom"), ("masked", "roberta")])
@pytest.mark.parametrize("comes_padded", [False, True])
def test_left_padding(kind, name, comes_padded):
    model, left = tiny_model(kind, name), tiny_tokenizer(collatekit, padding_side="left")
    collator = collator_for(kind, model=model)
    collator.tokenizer = TOKENIZER if comes_padded else left
    assert_trains_as_alone(model, kind, collator(left.pad(ROWS) if comes_padded else ROWS))


def test_a_subclass_keeps_its_own_model():
    for base, kind in ((Masking, "masked"), (Causal, "causal")):
        model = tiny_model(kind, "roberta")

        class Own(base):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.model = "mine"

        asked, plain = Own(TOKENIZER, model=model), Own(TOKENIZER)
        assert (asked.model, asked.attention, asked.position_ids_start) == ("mine", "positions", 2)
        assert (plain.model, plain.attention) == ("mine", None) and asked(PACKED)["position_ids"].min() == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_flash_attention():
    pytest.importorskip("flash_attn")
    model = tiny_model("causal", "llama").to("cuda", torch.bfloat16)
    model.set_attn_implementation("flash_attention_2")
    collator = Causal(TOKENIZER, padding_free=True, model=model)
    packed, padded = (model(**made(ROWS).to("cuda")).loss.item() for made in (collator, Causal(TOKENIZER)))
    assert collator.attention == "flash" and packed == pytest.approx(padded, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["4.49.0", "4.57.6"])
def test_windows_that_are_longer_than_the_probe_on_older_hosts(version):
    names = ["gemma2", "cohere2", "moshi", "mistral", *["doge"] * (version == "4.57.6")]
    report = run_python("-m", "utils.sweep", *names, env=environment(version, overlay=True), cwd=ROOT).stdout
    outcomes = {line.split()[2]: line.split()[0] for line in report.splitlines()[: len(names)]}
    assert outcomes == {name: "refused" if name in ("moshi", "doge") else "exact" for name in names}
