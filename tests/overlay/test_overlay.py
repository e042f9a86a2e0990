import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
import transformers

import collatekit
from collatekit.overlay.host import reason_to_stay_off
from tests.support import run_python

INSTALLED = Path(transformers.__file__).parent
OFF = {"COLLATEKIT_OVERLAY": "0"}
PROBE = """
    import warnings
    warnings.simplefilter("always")
    import transformers
    from transformers import BatchEncoding, DataCollatorWithPadding, DataCollatorForSeq2Seq, PreTrainedTokenizerBase
    for thing in (BatchEncoding.to, PreTrainedTokenizerBase.pad, DataCollatorWithPadding, DataCollatorForSeq2Seq):
        print(thing.__module__.partition(".")[0])
"""
OURS, THEIRS = ["collatekit"] * 4, ["transformers"] * 4


def test_every_import_path_gives_our_classes_and_the_rest_stays():
    from transformers import data, tokenization_utils_base, tokenization_utils_tokenizers, trainer
    from transformers.data import data_collator

    for module in (transformers, tokenization_utils_base, tokenization_utils_tokenizers):
        assert module.BatchEncoding is collatekit.BatchEncoding
    for module in (transformers, data, data_collator):
        for name in ("DataCollatorForLanguageModeling", "DataCollatorForWholeWordMask", "DataCollatorForSOP"):
            assert getattr(module, name) is getattr(collatekit, name)
    assert trainer.default_data_collator is collatekit.default_data_collator
    assert transformers.BertTokenizer.pad is collatekit.PreTrainedTokenizerBase.pad
    for name in ("PreTrainedTokenizerBase", "PreTrainedTokenizerFast", "TensorType"):
        assert getattr(transformers, name).__module__.startswith("transformers.")
    assert type(tokenization_utils_base.__loader__).__name__ == "SourceFileLoader"


def test_removed_classes_import_first_thing_and_after_transformers_builds_itself_again():
    code = """
        from transformers import DataCollatorForSOP
        import sys, transformers as first
        from transformers.utils import direct_transformers_import
        direct_transformers_import(first.__path__[0])
        from transformers import DataCollatorForWholeWordMask
        print(sys.modules["transformers"] is not first, hasattr(first.models, "DataCollatorForSOP"))
    """
    assert run_python(code=code).stdout.split() == ["True", "False"]


def test_the_hook_imports_nothing_is_quick_and_is_safe_to_run_twice():
    code = "import sys, _collatekit_startup as hook; hook.install(); print(*sys.meta_path, *sys.modules, sep='\\n')"
    lines = run_python(code=code).stdout.splitlines()
    assert sum("_collatekit_startup.Finder" in line for line in lines) == 1
    assert not {"collatekit", "numpy", "typing", "transformers"} & set(lines)
    timings = (run_python("-X", "importtime", code="pass").stderr for _ in range(9))
    microseconds = [int(re.search(r"(\d+) \| +_collatekit_startup", text)[1]) for text in timings]
    assert min(microseconds) < 3000


def test_turned_off_our_collators_still_take_transformers_tokenizers():
    code = """
        import collatekit, transformers
        from tests.support import tiny_tokenizer
        assert transformers.BatchEncoding is not collatekit.BatchEncoding
        collator = collatekit.DataCollatorForSeq2Seq(tiny_tokenizer(transformers), return_tensors="jax")
        print(collator([{"input_ids": [5, 6]}, {"input_ids": (7,)}])["input_ids"].tolist())
    """
    assert run_python(code=code, env=OFF).stdout == "[[5, 6], [7, 0]]\n"


def test_pickles_cross_between_the_overlay_and_plain_transformers(tokenizer, tmp_path):
    (tmp_path / "ours").write_bytes(pickle.dumps(tokenizer("w5", "w6")))
    code = """
        import pickle, sys
        sys.modules["collatekit"] = None
        import transformers
        from tests.support import tiny_tokenizer
        batch = pickle.load(open(sys.argv[-1], "rb"))
        collator = transformers.DataCollatorForLanguageModeling(tiny_tokenizer(transformers), seed=3)
        pickle.dump((batch, batch.tokens(), collator), open(sys.argv[-1], "wb"))
    """
    run_python(code=code.replace("sys.argv[-1]", repr(str(tmp_path / "ours"))), env=OFF)
    batch, tokens, collator = pickle.loads((tmp_path / "ours").read_bytes())
    assert type(batch) is collatekit.BatchEncoding and batch.n_sequences == 2
    assert batch.tokens() == tokens == ["[CLS]", "w5", "[SEP]", "w6", "[SEP]"]
    fresh = collatekit.DataCollatorForLanguageModeling(tokenizer, seed=3)
    assert type(collator) is type(fresh) and collator([[5] * 50])["labels"].equal(fresh([[5] * 50])["labels"])


def test_the_report():
    on, off = (run_python("-m", "collatekit", env=env).stdout for env in ({}, OFF))
    assert "transformers 5.27.1" in on and "overlay: on" in on
    assert "replaced    transformers.tokenization_utils_base.BatchEncoding" in on
    assert "overlay: off (COLLATEKIT_OVERLAY turns it off)" in off and "replaced" not in off


@pytest.fixture
def host(tmp_path):
    """A copy of the installed transformers, with some lines changed. It returns the environment that finds it."""

    def make(folder="site", edits=()):
        package = tmp_path / folder / "transformers"
        shutil.copytree(INSTALLED, package, ignore=lambda at, _: ["models"] if Path(at) == INSTALLED else [])
        (package / "models").symlink_to(INSTALLED / "models")
        for file, pattern, replacement in edits:
            text, count = re.subn(pattern, replacement, (package / file).read_text(), count=1, flags=re.DOTALL)
            assert count
            (package / file).write_text(text)
        return {"PYTHONPATH": str(package.parent)}

    return make


def version(number):
    return "__init__.py", r'__version__ = "[\d.]+"', f'__version__ = "{number}"'


def probe(env, *flags, code=PROBE):
    result = run_python(*flags, code=code, env=env)
    return result.stdout.split(), [line for line in result.stderr.splitlines() if "collatekit: " in line]


def test_it_stands_down_on_a_source_checkout_unless_forced(host, tmp_path):
    env = host("src")
    (tmp_path / ".git").mkdir()
    owners, [notice] = probe(env)
    assert owners == THEIRS and "source checkout" in notice and "COLLATEKIT_OVERLAY=force" in notice
    assert "overlay: off (transformers comes from" in run_python("-m", "collatekit", env=env).stdout
    assert probe(env | {"COLLATEKIT_OVERLAY": "force"}) == (OURS, [])


def test_it_stands_down_on_a_fork_that_pip_built(host, tmp_path):
    env = host()
    record = tmp_path / "site" / "transformers-5.27.1.dist-info"
    shutil.copytree(INSTALLED.parent / record.name, record)
    (record / "direct_url.json").write_text('{"url": "file:///fork", "vcs_info": {"vcs": "git"}}')
    owners, [notice] = probe(env)
    assert owners == THEIRS and "source checkout" in notice


@pytest.mark.parametrize(
    ("installer", "applies"), [("conda", True), ("conda\n", True), ("rpm\n", True), ("uv", False), (None, False)]
)
def test_a_release_that_a_packager_built_from_a_folder_is_no_checkout(tmp_path, installer, applies):
    record = tmp_path / "transformers-5.27.1.dist-info"
    record.mkdir()
    (record / "direct_url.json").write_text('{"url": "file:///build/work", "dir_info": {}}')
    if installer:
        (record / "INSTALLER").write_text(installer)
    assert (reason_to_stay_off("5.27.1", tmp_path / "transformers") is None) == applies


@pytest.mark.parametrize("number", ["4.40.2", "6.0.0.dev0"])
def test_it_stands_down_outside_the_supported_releases_even_with_warnings_as_errors(host, number):
    code = PROBE.replace('"always")', '"ignore"); warnings.filterwarnings("error", "collatekit")')
    owners, [notice] = probe(host(edits=[version(number)]), code=code)
    assert owners == THEIRS and f"transformers {number} is outside" in notice


def test_a_newer_release_is_untested_and_keeps_what_has_an_unknown_parameter(host):
    novelty = (
        "data/data_collator.py",
        r'(class DataCollatorWithPadding.*?return_tensors: str = "pt")',
        r"\1; novelty: int = 0",
    )
    env = host(edits=[version("5.28.0"), novelty])
    owners, [untested, left] = probe(env)
    assert owners == ["collatekit", "collatekit", "transformers", "collatekit"]
    assert "5.28.0 is untested" in untested and "DataCollatorWithPadding" in left and "novelty" in left
    assert re.search("left alone .*DataCollatorWithPadding.*novelty", run_python("-m", "collatekit", env=env).stdout)


def test_if_batch_encoding_is_left_alone_the_process_still_holds_one_such_class(host):
    env = host(edits=[("tokenization_utils_base.py", "non_blocking: bool = False", r"\g<0>, stream=None")])
    code = """
        import transformers
        from tests.support import tiny_tokenizer
        batch = transformers.DataCollatorWithPadding(tiny_tokenizer(transformers))([{"input_ids": [5]}])
        print(type(batch) is transformers.BatchEncoding, batch.to.__module__)
    """
    owners, [notice] = probe(env, code=code)
    assert owners == ["True", "transformers.tokenization_utils_base"] and "stream" in notice


def test_a_failure_warns_once_and_leaves_transformers_whole():
    owners, [notice] = probe({}, code='\n    import sys; sys.modules["collatekit.objectives"] = None' + PROBE)
    assert owners == THEIRS and "the overlay failed" in notice


def test_the_overlay_does_not_import_the_loader_that_imports_it():
    assert (
        run_python(code="import sys, collatekit.overlay; print('_collatekit_loader' in sys.modules)").stdout
        == "False\n"
    )


# With -S and the same path, this is a process that was running when collatekit was installed.
UNHOOKED = {"PYTHONPATH": os.pathsep.join([str(Path(collatekit.__file__).parents[1]), str(INSTALLED.parent)])}


@pytest.mark.parametrize(
    ("imports", "env", "owner"),
    [
        ("collatekit, transformers", {}, "collatekit"),
        ("collatekit, transformers", OFF, "transformers"),
        ("transformers, collatekit", {}, "transformers"),
    ],
)
def test_without_the_hook_importing_collatekit_first_starts_the_overlay(imports, env, owner):
    code = f"import {imports}; print(transformers.BatchEncoding.to.__module__.partition('.')[0])"
    assert probe(UNHOOKED | env, "-S", code=code) == ([owner], [])


def test_without_the_hook_the_report_does_not_say_on():
    report = run_python("-S", "-m", "collatekit", env=UNHOOKED).stdout
    assert "overlay: needs `import collatekit` before transformers (the start-up hook did not run" in report
    assert "overlay: on" not in report
