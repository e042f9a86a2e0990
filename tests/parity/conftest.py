import contextlib

import pytest

from tests.parity import cases
from utils.releases import CURRENT, LAST_4X, environment
from utils.remote import Remote


@pytest.fixture(scope="session")
def upstream():
    """A process on a real release, with the overlay off."""
    with contextlib.ExitStack() as stack:
        running = {}

        def on(version):
            if version not in running:
                settings = environment(version, overlay=False, tensorflow=version == LAST_4X)
                running[version] = stack.enter_context(Remote(settings))
            return running[version]

        yield on


@pytest.fixture(scope="session")
def check(upstream):
    """Asserts that a case gives in collatekit what it gives upstream. JAX has to give NumPy's values."""

    def compare(case, version=None, corrected=lambda batches: batches):
        if case.framework == "jax":
            assert cases.values("collatekit", case) == cases.values("collatekit", case.on("np"))
            return
        reference = upstream(version or (LAST_4X if case.framework == "tf" else CURRENT))
        expected = corrected(reference(cases.run, "transformers", case))
        assert cases.run("collatekit", case) == expected
        # Under the overlay, this is transformers' own tokenizer with our `pad`.
        assert cases.run("transformers", case) == expected

    return compare
