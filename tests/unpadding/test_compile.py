"""Under `torch.compile`, a padded batch is unpadded and the layers stay compiled."""

import copy

import pytest
import torch

import collatekit

from .support import IS_4X, build, distance, examples, gradient, packed, padded

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def compiled(model, part, **options):
    if part == "wrapped":
        return torch.compile(model, **options)
    parts = {"model": [model], "body": [model.base_model], "layers": getattr(model.base_model, "layers", ())}
    for module in parts[part]:
        module.compile(**options)
    return model


@pytest.mark.parametrize("part", ["wrapped", "model", "body", "layers"])
def test_fifty_batches_make_at_most_three_graphs_for_a_layer(part):
    model, graphs, runs = build(num_hidden_layers=1), [], []
    plain, handle = copy.deepcopy(model), collatekit.unpad(model)

    def backend(graph, inputs):
        if any(node.op != "placeholder" and "silu" in str(node.target) for node in graph.graph.nodes):
            graphs.append(graph)
            return lambda *inputs: runs.append(1) or graph(*inputs)
        return graph

    model = compiled(model, part, backend=backend)
    for number in range(50):
        batch = padded(
            examples((9 + number, 2 + number % 7 * number // 6, 9)[: 2 + number % 2], prefix=20 * (number % 3))
        )
        batch["labels"][:, :3] = -100
        losses = model(**batch).loss, plain(**batch).loss
        assert distance(*losses) < 2e-5 and distance(gradient(model, losses[0]), gradient(plain, losses[1])) < 2e-5
    assert "block_attention" in graphs[-1].code
    assert len(runs) == 50 and len(graphs) <= 3 and handle.tokens_computed < 0.7 * handle.tokens_given


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_backward_pass_of_a_compiled_layer_with_dropout(checkpoints):
    model, batch = build(attention_dropout=0.3, num_hidden_layers=1).double(), padded()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    handle, weight = collatekit.unpad(compiled(model, "layers", backend="aot_eager")), model.model.embed_tokens.weight

    def loss():
        torch.manual_seed(0)
        return model(**batch).loss

    [slope] = torch.autograd.grad(loss(), weight)
    before = loss().item()
    weight.data += 1e-2 * slope / slope.norm()
    assert abs((loss().item() - before) / 1e-2 / slope.norm() - 1) < 0.05 and handle.tokens_computed == 3 * 79


@pytest.mark.parametrize(("name", "part"), [("llama", "model"), ("llama", "layers"), ("bloom", "body")])
def test_packed_rows(name, part):
    if IS_4X and name == "bloom":
        pytest.skip("This BLOOM takes no position ids.")
    model, rows = build(name, num_hidden_layers=1), examples((9, 2, 4))
    alone = torch.cat([model(torch.tensor([row])).logits for row in rows], 1)
    collatekit.unpad(model)
    assert distance(compiled(model, part, backend="eager")(**packed(rows)).logits, alone) < 2e-5


@pytest.mark.skipif(IS_4X, reason="The stand-in is written for transformers 5.")
def test_flash_attention_runs_between_the_graphs_of_a_layer(monkeypatch):
    from tests.flash_stand_in import use_flash

    model, graphs = use_flash(build(num_hidden_layers=1), monkeypatch), []
    plain, handle = copy.deepcopy(model), collatekit.unpad(model)
    compiled(model, "layers", backend=lambda graph, inputs: graphs.append(graph) or graph)
    for length in range(10, 20):
        batch, before = padded(examples((length, 2), prefix=20)), len(graphs)
        assert distance(model(**batch).loss, plain(**batch).loss) < 2e-5
        assert length < 12 or len(graphs) == before
    assert graphs and handle.tokens_computed < 0.6 * handle.tokens_given


def test_fullgraph_gets_the_plain_call():
    model = build()
    expected = model(**padded()).loss
    collatekit.unpad(model)
    assert distance(torch.compile(model, backend="eager", fullgraph=True)(**padded()).loss, expected) < 2e-5


def test_a_compiled_loss_can_read_the_logits():
    model, batch = build(), padded()
    loss = torch.compile(lambda logits: logits[0].square().mean(), backend="aot_eager")
    expected = gradient(model, loss(model(**batch).logits))
    collatekit.unpad(model)
    assert distance(gradient(model, loss(model(**batch).logits)), expected) < 2e-5
