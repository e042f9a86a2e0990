"""The trial takes no mode that is wrong on a model, and leaves no trace."""

import copy

import peft
import pytest
import torch

import collatekit
from collatekit.unpadding import modes

from .support import assert_like_each_example_alone, assert_like_the_plain_call, build, examples, packed, padded


class Mixer(torch.nn.Module):
    """Adds a little of the token before, which no attention mask can stop."""

    def __init__(self, norm, strength):
        super().__init__()
        self.norm, self.strength = norm, torch.nn.Parameter(torch.tensor([strength]))

    def forward(self, states):
        return self.norm(states + self.strength * torch.nn.functional.pad(states, (0, 0, 1, -1)))


@pytest.mark.parametrize(("strength", "dtype"), [(0.0, torch.float32), (0.004, torch.bfloat16)])
def test_a_leak_that_starts_at_zero_or_is_as_small_as_rounding(strength, dtype):
    model = build()
    model.model.norm = Mixer(model.model.norm, strength)
    handle = collatekit.unpad(model.to(dtype))
    model(**padded())
    assert handle.mode == "grouped"


def test_a_window_that_the_model_ignores_and_that_is_longer_than_the_trial():
    assert assert_like_the_plain_call(build("llama", sliding_window=20), padded()).mode == "grouped"


@pytest.mark.parametrize("name", ["mistral", "gemma3_text"])
def test_a_window_that_is_longer_than_the_trial(name):
    assert assert_like_the_plain_call(build(name, sliding_window=20), padded(examples(prefix=25))).mode == "shared"


def test_a_limit_that_goes_by_the_place_in_the_row():
    settings = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [0, 1], "attn_scale": 1.0}
    model, rows = build("llama4_text", floor_scale=32, attention_chunk_size=64, **settings), examples((20, 25, 20))
    assert assert_like_each_example_alone(model, rows, packed(rows)).mode == "grouped"


def test_a_model_that_sees_its_padding_is_unchanged_with_one_warning():
    model = build("fnet")
    with (
        pytest.warns(UserWarning, match="unpad lets FNetForMaskedLM compute all padding") as caught,
        collatekit.unpad(model) as handle,
    ):
        for _ in range(2):
            model(padded()["input_ids"])
        with pytest.raises(ValueError, match="These rows are packed"):
            model(**packed(examples()))
    assert len(caught) == 1 and handle.mode == "unchanged" and handle.tokens_computed == handle.tokens_given == 400


def test_a_head_that_goes_round_the_patched_body():
    model = build()
    model.forward = lambda input_ids, **_: type(model.model).forward(model.model, input_ids)
    handle = collatekit.unpad(model)
    with pytest.warns(UserWarning, match="its head does not call its LlamaModel"):
        model(**padded())
    with pytest.raises(ValueError, match="These rows are packed"):
        model(**packed(examples()))
    assert handle.mode == "unchanged"


def test_the_trial_leaves_the_model_and_the_generator_as_they_were():
    model = build("mistral", sliding_window=50)
    model.model.layers[0].eval()
    torch.nn.init.zeros_(model.model.layers[1].mlp.up_proj.weight)
    before, weights, generator = copy.deepcopy(model), list(model.parameters()), torch.get_rng_state()
    with collatekit.unpad(model):
        model(**padded())
    assert torch.equal(generator, torch.get_rng_state()) and model.config.sliding_window == 50
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    assert list(map(id, weights)) == list(map(id, model.parameters()))
    assert all(torch.equal(*pair) and pair[0].grad is None for pair in zip(weights, before.parameters(), strict=True))


def test_a_result_is_kept_for_each_setting(monkeypatch):
    trials, try_modes = [], modes.try_modes
    monkeypatch.setattr(modes, "try_modes", lambda *arguments: trials.append(1) or try_modes(*arguments))
    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules=["q_proj"]))
    handle = collatekit.unpad(model)
    assert handle.mode is None and not trials
    for _ in range(2):
        model(**padded())
        with model.disable_adapter():
            model(**padded())
    assert len(trials) == 2
    with torch.autocast("cpu", torch.bfloat16):
        model(**padded())
    model.double()(**padded())
    assert (len(trials), handle.mode) == (4, "shared")
    model.set_attn_implementation("eager")
    model(**padded())
    assert (len(trials), handle.mode) == (5, "shared")
