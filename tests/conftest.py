import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import collatekit
from tests.support import FRAMEWORKS, tiny_tokenizer

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The threads of parallel test processes would wait for each other.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer that is built
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 80)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk through all that the frameworks have imported.


@pytest.fixture
def tokenizer():
    return tiny_tokenizer(collatekit)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(scope="session")
def pretrained():
    """Loads transformers' tokenizer for a hub name. Tests share the result, so they must not change it."""
    import transformers

    return functools.cache(transformers.AutoTokenizer.from_pretrained)
