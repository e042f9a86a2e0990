"""A few steps on this rank under each wrapper, with and without `unpad`."""

import warnings

import accelerate
import peft
import torch
import transformers
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import collatekit
from tests.support import tiny_tokenizer
from tests.training import arguments
from tests.unpadding.support import build, distance, examples, padded, real_logits

transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", module="torch|transformers")


class Wrapped:
    """A wrapped model, which is trained as torch's own wrappers expect."""

    def __init__(self, model):
        self.model, self.weights = model, [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.SGD(self.weights, 0.1)

    def step(self, loss):
        """Returns the whole gradient."""
        loss.backward()
        gradient = torch.cat([whole(0 * one if one.grad is None else one.grad).flatten() for one in self.weights])
        self.optimizer.step()
        self.optimizer.zero_grad()
        return gradient


class Zero:
    def __init__(self, model, stage):
        import deepspeed

        # DeepSpeed would take a minute to compile this faster way to reduce.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Small weights would otherwise stay whole on each rank.
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 10_000)
        config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
        self.weights, self.gradient_of = list(model.parameters()), deepspeed.utils.safe_get_full_grad
        self.model, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(self.weights, 0.1), config=config)

    def step(self, loss):
        self.model.backward(loss)
        gradient = torch.cat([self.gradient_of(weight).flatten() for weight in self.weights])
        self.model.step()
        return gradient


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def loaded(model, folder, **settings):
    folder = folder / f"model-{distributed.get_rank()}"
    model.config.save_pretrained(folder)  # In the model's `save_pretrained`, only the first rank would write.
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return type(model).from_pretrained(folder, **settings).train()


def wrap(wrapper, model, options, folder):
    if wrapper == "ddp":
        if "reentrant" in options:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        # This is what `Trainer` passes.
        unused = "reentrant" not in options
        return Wrapped(torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused))
    if wrapper == "fully_shard":
        units = list(next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)))
        for unit in (*units, *([model.model.embed_tokens, model.model] if "body" in options else []), model):
            fsdp.fully_shard(unit, reshard_after_forward="kept" not in options)
        return Wrapped(model)
    if wrapper == "accelerate":
        # On a CPU, `Accelerator` ignores the plugin that `Trainer` passes, so we make the call that it would make.
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="TRANSFORMER_BASED_WRAP", reshard_after_forward=True
        )
        return Wrapped(accelerate.utils.fsdp2_prepare_model(accelerator, model))
    if wrapper in ("transformers", "tensor_parallel"):
        sizes = {"fsdp_size": 2} if wrapper == "transformers" else {"tp_size": 2, "ep_size": 1 + ("experts" in options)}
        return Wrapped(loaded(model, folder, distributed_config=transformers.distributed.DistributedConfig(**sizes)))
    if wrapper == "qlora":  # Each rank trains on its own.
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = peft.prepare_model_for_kbit_training(loaded(model, folder, quantization_config=four_bits))
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return Wrapped(peft.get_peft_model(model, lora))
    return Zero(model, {"zero2": 2, "zero3": 3}[wrapper])


def steps(name, wrapper):
    """For each step and rank, the inputs and what reads the logits. The ranks take different routes in each step."""
    uneven, full = padded(examples((40, 3, 2, 21), prefix=17)), padded(examples((30, 30)))
    square = padded(examples((5, 5))) | {"attention_mask": torch.ones(2, 1, 5, 5, dtype=torch.bool).tril()}
    typed = uneven | ({"token_type_ids": uneven["attention_mask"]} if name == "bert" else {})
    unscored = uneven | {"labels": torch.full_like(uneven["labels"], -100)}
    return [
        [(square if name == "llama" else full, None), (uneven, None)],
        [(typed, None), (full, None)],
        [(unscored, None), (padded(), None)],
        [(padded(), None), (uneven | {"output_hidden_states": True}, None)],
        [(uneven, "metric"), (padded(), None)],
        # Even without `unpad`, ZeRO-3 hangs if the ranks' backward passes take different routes.
        [(padded(), "loss" if wrapper == "zero3" else None), (uneven, "loss")],
        [(uneven, None), (padded(), None)],
    ]


def train(wrapped, name, wrapper):
    # The ranks of a tensor-parallel model get the same batch.
    rank, results = 1 if wrapper == "tensor_parallel" else distributed.get_rank(), []
    for by_rank in steps(name, wrapper):
        batch, reader = by_rank[rank]
        # `Trainer` passes the count of all ranks' targets, so that a rank without any has a loss of 0.
        output = wrapped.model(**batch, **{} if name == "bert" else {"num_items_in_batch": 100})
        loss = whole(output.loss)
        if reader:
            results.append(real_logits(output, batch))
        if reader == "loss":
            loss = loss + results[-1].logsumexp(1).square().mean()
        if "output_hidden_states" in batch:
            results += [state[batch["attention_mask"] == 1] for state in output.hidden_states or ()]
        results += [1 + loss.detach().nan_to_num(), wrapped.step(loss) + 1e-9]
    return results


def train_with_trainer(model, folder, unpads):
    """`Trainer` wraps the model itself. Returns the handle, and the logs with the last weights."""
    collator = collatekit.DataCollatorForCausalLM(tiny_tokenizer(collatekit))
    rows = [{"input_ids": ids} for ids in examples([30] * 6 + [3, 40, 9] * 4, prefix=17)]
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
    trainer = transformers.Trainer(model, arguments(folder, **settings), collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    handle = collatekit.unpad(trainer) if unpads else None
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    logs = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
    return handle, [*torch.tensor(logs).T, *model.parameters()]


def compare(folder, wrapper, name, *options):
    """Returns the handle, and the largest relative error of a loss, a gradient or an output that was read."""
    results = []
    for unpads in (False, True):
        model = build(name, tie_word_embeddings="tied" in options)
        if wrapper == "trainer":
            handle, found = train_with_trainer(model, folder, unpads)
            results.append(found)
            continue
        handle = collatekit.unpad(model) if unpads and "before" in options else None
        wrapped = wrap(wrapper, model, options, folder)
        handle = handle or (collatekit.unpad(wrapped.model) if unpads else None)
        results.append(train(wrapped, name, wrapper))
    errors = [distance(found, expected) for expected, found in zip(*results, strict=True)]
    return handle, float(torch.tensor(errors).max())
