import warnings

import pytest


@pytest.fixture(autouse=True)
def unpad_warns_only_where_a_test_expects_it():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "unpad lets")
        yield


@pytest.fixture
def lost_speed():
    with pytest.warns(UserWarning, match="unpad lets"):
        yield
