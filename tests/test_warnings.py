import copy
import importlib
import inspect
import warnings

import pytest
import torch

from collatekit import CollatekitWarning
from collatekit.errors import warn, warn_once


class Owner:
    pass


def test_a_warning_points_at_the_users_line_through_other_libraries():
    loader = torch.utils.data.DataLoader(["slow"], batch_size=None, collate_fn=warn)
    with pytest.warns(CollatekitWarning, match="slow") as caught:
        line, _ = inspect.currentframe().f_lineno, list(loader)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    assert issubclass(CollatekitWarning, UserWarning)


def test_once_means_for_each_owner_and_kind_or_else_for_each_line():
    owner = Owner()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number in range(2):
            warn_once(owner, f"cut {number}", "cut")
            warn_once(owner, "slow")
            warn_once(None, f"first line {number}", "line")
            warn_once(None, f"second line {number}", "line")
        warn_once(copy.copy(owner), "slow")
    assert [str(warning.message) for warning in caught] == ["cut 0", "slow", "first line 0", "second line 0", "slow"]
    assert not vars(owner)


def test_a_warning_during_an_import_points_at_the_import(tmp_path, monkeypatch):
    (tmp_path / "_collatekit_example.py").write_text("from collatekit.errors import warn; warn('slow')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(CollatekitWarning) as caught:
        line, _ = inspect.currentframe().f_lineno, importlib.import_module("_collatekit_example")
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
