import pytest

from collatekit.overlay.compare import compare
from tests.support import run_python


def test_the_reference_has_not_drifted():
    report = run_python("-m", "utils.check_upstream").stdout
    assert all(f"{kind}: nothing" in report for kind in ("New", "Changed", "Gone")) and "generate_merges" in report


@pytest.mark.slow
def test_another_release_is_reported_and_fails_the_check():
    result = run_python("-m", "utils.check_upstream", "4.41.2", check=False)
    assert result.returncode == 1 and "transformers 4.41.2" in result.stdout
    assert "PreTrainedTokenizerBase.pad: the parameter padding_side" in result.stdout.partition("Gone:")[2]
    assert "PreTrainedTokenizerBase.pad: the positional order" in result.stdout.partition("Changed:")[2]


def test_new_parameters_and_methods_and_changed_defaults_are_found():
    class Theirs:
        def method(self, size=2, *, novelty=None): ...
        def another(self): ...

    class Ours:
        def method(self, size=1, *, extra=None): ...

    assert compare("C", Theirs, Ours) == [
        ("new", "C.another", "a method"),
        ("changed", "C.method", "the default of size is 2, and ours is 1"),
        ("new", "C.method", "the parameter novelty"),
    ]
