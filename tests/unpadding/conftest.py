import warnings

import pytest


@pytest.fixture(autouse=True)
def unpad_warns_only_where_a_test_expects_it():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "unpad lets|A collator was built")
        yield
