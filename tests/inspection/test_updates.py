"""What the audit says about the optimizer's steps, beside what real training does to the weights."""

import pickle
import re

import peft
import pytest
import torch
import transformers

from tests.inspection import records as r
from tests.inspection import setups as s
from tests.support import BERT


def classifier(dtype=torch.float32, adapter=None, optimizer=None, **settings):
    model = s.build("BertForSequenceClassification", s.load(BERT), hidden_size=64).to(dtype)
    model = peft.get_peft_model(model, adapter) if adapter else model
    extras = {"optimizers": optimizer(model.parameters())} if optimizer else {}
    return r.classifier(model=model, extras=extras, **{"learning_rate": 5e-5} | settings)


def trained(setup):
    """The values of the body's matrices before and after training."""
    weights = [one for one in setup["dataset"].model.bert.encoder.parameters() if one.ndim == 2]
    before = torch.nn.utils.parameters_to_vector(weights).float()
    setup["dataset"].train()
    return before, torch.nn.utils.parameters_to_vector(weights).float()


def warming_up(steps, rate=1e-4, scale=1):
    def make(weights):
        optimizer = torch.optim.AdamW(weights, rate)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: scale * min(step / steps, 1))

    return make


def decaying(steps):
    return lambda weights: (one := torch.optim.AdamW(weights), torch.optim.lr_scheduler.StepLR(one, steps))


def cycle(peak):
    return lambda weights: (one := torch.optim.AdamW(weights), torch.optim.lr_scheduler.OneCycleLR(one, peak, 18))


def for_the_head_alone(weights):
    *body, weight, bias = weights
    return torch.optim.AdamW([{"params": body, "lr": 0}, {"params": [weight, bias]}]), None


def with_frozen_body(**settings):
    setup = classifier(**settings)
    setup["dataset"].model.bert.requires_grad_(False)
    return setup


def adapted(head_dtype):
    setup = classifier(torch.float16, peft.LoraConfig(task_type="SEQ_CLS"), learning_rate=1e-3, optim="adamw_torch")
    head = setup["dataset"].model.classifier.to(head_dtype)
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].to(head_dtype))
    return setup


RELATIVE = {"scale_parameter": True, "relative_step": True, "lr": None}
CORRECT = {
    "the defaults": classifier,
    "a warm-up of half the run": lambda: classifier(warmup_steps=9),
    "a long warm-up of a long run": lambda: classifier(warmup_steps=5000, max_steps=10**6),
    "a warm-up that a constant schedule ignores": lambda: classifier(warmup_steps=500, lr_scheduler_type="constant"),
    "a schedule that follows the metrics": lambda: classifier(
        optimizer=lambda weights: (one := torch.optim.AdamW(weights), torch.optim.lr_scheduler.ReduceLROnPlateau(one))
    ),
    "a schedule that holds the rate": lambda: classifier(optimizer=warming_up(4, rate=1, scale=1e-4)),
    "a schedule that counts steps": lambda: classifier(optimizer=decaying(18), num_train_epochs=9),
    "a cycle": lambda: classifier(optimizer=cycle(1e-4)),
    "an adapter that starts at 0": lambda: classifier(
        adapter=peft.OFTConfig(task_type="SEQ_CLS", oft_block_size=8, target_modules=["query"]), learning_rate=1e-3
    ),
    "a body with the rate 0": lambda: classifier(optimizer=for_the_head_alone),
    "a high rate for SGD": lambda: classifier(optim="sgd", learning_rate=0.1),
    "a high rate for a head": lambda: with_frozen_body(learning_rate=0.1),
    "a high rate for a prompt": lambda: classifier(
        adapter=peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=4), learning_rate=0.3
    ),
    "an adapter on float16": lambda: adapted(torch.float32),
    "Adafactor with its own rate": lambda: classifier(
        optimizer=lambda weights: (
            one := transformers.Adafactor(weights, **RELATIVE),
            transformers.optimization.AdafactorSchedule(one, 1e-3),
        )
    ),
}
FAULTS = {
    "float16": ("infinite or NaN", lambda: classifier(torch.float16, optim="adamw_torch")),
    "a head in float16 beside an adapter": ("infinite or NaN", lambda: adapted(torch.float16)),
    "a long warm-up": ("half of its warm-up", lambda: classifier(warmup_steps=40)),
    "few steps after accumulation": ("warm-up", lambda: classifier(warmup_steps=9, gradient_accumulation_steps=6)),
    "a long warm-up of your own": ("warm-up", lambda: classifier(optimizer=warming_up(40))),
    "one step, which warms up": ("warm-up", lambda: classifier(warmup_steps=1, max_steps=1)),
    "a high rate": ("times as large", lambda: classifier(learning_rate=0.1)),
    "a high rate of your own": ("times as large", lambda: classifier(optimizer=warming_up(1, rate=0.1))),
    "a rate that is lost in rounding": ("bfloat16 change", lambda: classifier(torch.bfloat16, learning_rate=2e-7)),
    "a schedule that counts epochs": ("near 0", lambda: classifier(optimizer=decaying(1), num_train_epochs=9)),
    "a cycle that rises too high": ("times as large", lambda: classifier(optimizer=cycle(0.2))),
}


@pytest.mark.parametrize("name", s.cases(CORRECT, {"the defaults"}))
def test_sound_steps_are_checked_and_pass(name):
    report = s.run(CORRECT[name]())
    assert report.ok and report.judged["wrong_updates"] == 48 and "so small" not in str(report), str(report)


@pytest.mark.parametrize("name", s.cases(FAULTS, {"a high rate"}))
def test_unsound_steps_are_named(name):
    words, make = FAULTS[name]
    report = s.run(make())
    assert list(report.rows) == ["wrong_updates"] and words in str(report), str(report)


@pytest.mark.slow
def test_real_training_does_what_the_findings_say():
    assert not trained(FAULTS["float16"][1]())[1].isfinite().all()
    before, after = trained(FAULTS["a high rate"][1]())
    assert (after - before).norm() > before.norm()
    assert torch.ne(*trained(FAULTS["a rate that is lost in rounding"][1]())).float().mean() < 0.01
    trained(setup := FAULTS["a long warm-up"][1]())
    assert max(entry.get("learning_rate", 0) for entry in setup["dataset"].state.log_history) < 5e-5 / 2


@pytest.mark.slow
@pytest.mark.parametrize("rate", [2e-6, 2e-5])
def test_a_note_gives_the_share_of_the_weights_that_bfloat16_lets_change(rate):
    report = s.run(setup := classifier(torch.bfloat16, learning_rate=rate))
    before, after = trained(setup)
    [stated] = re.findall(r"about (\d+)% of the weights", str(report))
    assert report.ok and int(stated) / 100 == pytest.approx((before != after).float().mean().item(), rel=0.35)


@pytest.mark.parametrize("optimizer", [warming_up(4), cycle(1e-4)])
def test_the_optimizer_and_its_schedule_stay_as_they_are(optimizer):
    trainer = classifier(optimizer=optimizer)["dataset"]
    before = pickle.dumps([trainer.optimizer.state_dict(), trainer.lr_scheduler.state_dict()])
    assert s.run(trainer).judged["wrong_updates"]
    assert pickle.dumps([trainer.optimizer.state_dict(), trainer.lr_scheduler.state_dict()]) == before
    assert s.run(plain := classifier()["dataset"]).ok and plain.optimizer is plain.lr_scheduler is None


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, decaying(2)])
def test_a_trainer_that_has_trained_is_not_judged_by_its_last_rate(optimizer):
    trained(setup := classifier(optimizer=optimizer))
    assert (report := s.run(setup)).ok and bool(report.judged["wrong_updates"]) == (not optimizer), str(report)


def test_an_optimizer_that_cannot_be_copied_is_unchecked():
    class Own(transformers.Trainer):
        def create_optimizer(self, model=None):
            raise AssertionError("It may change the model.")

    made = classifier()["dataset"]
    own = s.trainer(made.model, made.data_collator, made.train_dataset, Own)
    for trainer, reason in (own, "method of your own"), (classifier(optim="galore_adamw")["dataset"], "does not run"):
        report = s.run(trainer).raise_for_findings()
        assert reason in report.unchecked["wrong_updates"] and "no findings" not in str(report)
