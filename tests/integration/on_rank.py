"""One rank of the torchrun test."""

import pickle
import sys
from pathlib import Path

from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

from tests.integration.test_engines import ROWS, collator
from tests.support import lists

distributed.init_process_group("gloo")
loader = DataLoader(ROWS, 5, sampler=DistributedSampler(ROWS), collate_fn=collator("pt"), num_workers=1)
stream = collator("pt")
stream.rng = "stream"
results = {"by example": [lists(batch) for batch in loader], "stream": lists(stream(ROWS))}
Path(sys.argv[1], str(distributed.get_rank())).write_bytes(pickle.dumps(results))
distributed.barrier()
distributed.destroy_process_group()
