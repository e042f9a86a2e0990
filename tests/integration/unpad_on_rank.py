"""`unpad` under the real wrappers, on two CPU ranks whose batches differ. Each case is compared with the plain run.

`python -m tests.integration.unpad_on_rank ["WRAPPER MODEL OPTION ..." ...]` starts the ranks, by default for `CASES`.
With the option "before", `unpad` comes before the wrapper. With "tied", the head shares the embeddings' weights.
"""

import datetime
import faulthandler
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import torchrun
from utils.releases import WRAPPERS, environment

# Each case has the mode that it must get. DeepSpeed comes last, since it patches torch for good.
CASES = {
    "trainer llama tied": "shared",
    "ddp llama": "shared",
    "ddp llama tied before": "shared",
    "ddp bert tied": "packed",
    "ddp bloom tied": "grouped",
    "ddp bloom tied reentrant": "grouped",
    "ddp lfm2 tied reentrant": "shared",
    "fully_shard llama": "shared",
    "fully_shard llama body": "shared",
    "fully_shard mixtral kept": "shared",
    "fully_shard bert tied": "packed",
    "fully_shard lfm2 tied": "shared",
    "fully_shard bloom tied": "unchanged",
    "accelerate gemma2": "shared",
    "accelerate llama": "shared",
    "accelerate llama before": "shared",
    "accelerate llama tied": "shared",
    "accelerate llama tied before": "shared",
    "transformers llama": "shared",
    "transformers llama tied": "shared",
    "tensor_parallel llama": "shared",
    "tensor_parallel mixtral experts": "shared",
    "tensor_parallel gemma2": "shared",
    "qlora llama": "shared",
    "zero2 llama": "shared",
    "zero3 llama": "shared",
    "zero3 llama tied before": "shared",
    "zero3 lfm2 tied": "shared",
}


def launch(*cases):
    """Prints what each rank printed, and fails if a case does."""
    env = environment(WRAPPERS, overlay=True) | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as folder:
        try:
            torchrun(2, __spec__.name, folder, *cases or CASES, env=env)
        finally:
            for log in sorted(Path(folder).glob("rank-*")):
                print(f"On {log.name}:\n{log.read_text()}")


def on_rank(folder, *cases):
    from torch import distributed

    from tests.integration.wrappers import compare

    # With the group made here, DeepSpeed looks for no address of its own.
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    sys.stdout = sys.stderr = Path(folder, f"rank-{distributed.get_rank()}").open("w", buffering=1)  # noqa: SIM115
    faulthandler.enable()  # Gloo aborts the process if the ranks fall out of step.
    failures = 0
    for case in cases:
        print(case, end=": ")
        sys.stdout.flush()
        handle, error = compare(Path(folder), *case.split())
        saves = handle.tokens_computed < handle.tokens_given
        # Under DDP, reentrant checkpointing allows one group only.
        should_save = handle.mode != "unchanged" and not (handle.mode == "grouped" and "reentrant" in case)
        is_right = error < 5e-5 and handle.mode == CASES.get(case, handle.mode) and saves == should_save
        failures += not is_right
        print(f"{'passed' if is_right else 'FAILED'}, with an error of {error:.1e}. {handle!r}")
    distributed.barrier()
    distributed.destroy_process_group()
    return failures


if __name__ == "__main__":
    sys.exit(on_rank(*sys.argv[1:]) if "RANK" in os.environ else launch(*sys.argv[1:]))
