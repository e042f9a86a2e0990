"""A wheel and a git URL, each in a new environment and used from outside the checkout."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.releases.record_docs import blocks
from tests.support import BERT, run_python
from utils.releases import ROOT

pytestmark = pytest.mark.slow

MAIN_JOB = f"""
    import collatekit, LIBRARY as library
    kind = library.PreTrainedTokenizerFast if library is collatekit else library.AutoTokenizer
    tokenizer = kind.from_pretrained({BERT!r})
    collator = library.DataCollatorForLanguageModeling(tokenizer, seed=0, rng="example", return_tensors="np")
    batch = collator([tokenizer("The quick brown fox jumps over the lazy dog. " * 5), tokenizer("Short.")])
    assert type(batch) is library.BatchEncoding is collatekit.BatchEncoding and "site-packages" in collatekit.__file__
    print(tokenizer.decode(batch["input_ids"][0]))

    packed = collatekit.PackedDataset([tokenizer("word " * count) for count in (1, 2, 5, 6)], max_length=11)
    causal = collatekit.DataCollatorForCausalLM(tokenizer, attention="segments", return_tensors="np")
    assert sorted(causal(list(packed))["segment_ids"].tolist()) == [[1] * 8 + [2] * 3, [1] * 7 + [2] * 4]
    assert collatekit.audit(packed, causal).tokens == 22
"""
CHILD_PROCESS = """
    import multiprocessing, numpy, collatekit
    from tokenizers import Tokenizer, models
    backend = Tokenizer(models.WordLevel({"a": 0, "[MASK]": 1}, unk_token="a"))
    tokenizer = collatekit.PreTrainedTokenizerFast(backend, mask_token="[MASK]")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(collatekit.DataCollatorForLanguageModeling(tokenizer, seed=0, return_tensors="np"), ([[0]],))
"""


@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_install_use_and_uninstall(source, tmp_path):
    tree, site = tmp_path / "tree", Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    shutil.copytree(ROOT / "src", tree / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    if source == "wheel":
        run_python("-m", "build", tree)  # by way of the source distribution
        target = list((tree / "dist").glob("*.whl"))
    elif source == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            subprocess.run(["git", *command], cwd=tree, check=True, capture_output=True)
        target = [f"git+{tree.as_uri()}"]
    else:
        target = ["--editable", tree]
    run_python("-m", "venv", tmp_path / "env")

    def run(*arguments, **options):
        return run_python(*arguments, python=tmp_path / "env/bin/python", cwd=tmp_path, **options)

    job = MAIN_JOB.replace('"site-packages"', '"tree"') if source == "editable" else MAIN_JOB
    run("-m", "pip", "install", "--no-compile", *target)
    assert "transformers is not installed" in run("-m", "collatekit").stdout
    assert not (site / "torch").exists()
    assert source == "editable" or (site / "collatekit/py.typed").exists()
    alone = run(code=job.replace("LIBRARY", "collatekit")).stdout
    assert "not a PyTorch DataLoader worker" in run(code=CHILD_PROCESS, check=False).stderr

    run("-m", "pip", "install", "--no-compile", "transformers==5.27.1")
    assert run(code=job.replace("LIBRARY", "transformers")).stdout == alone and "[MASK]" in alone

    if source != "editable":
        # torch is too large to install again, so it and accelerate come from this environment.
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        checks = f"""
assert trainer.state.global_step == 1 and type(batch) is collatekit.BatchEncoding
assert collatekit.__file__.startswith({str(site)!r})
"""
        run(code="".join(blocks(ROOT / "README.md", "python")) + checks)
        (site / "borrowed.pth").unlink()

    run("-m", "pip", "uninstall", "--yes", "collatekit")
    assert not [*site.glob("*collatekit*"), *site.glob("__pycache__/*collatekit*")]
    assert run(code="import transformers; print(transformers.BatchEncoding.to.__module__)").stdout.startswith(
        "transformers"
    )
