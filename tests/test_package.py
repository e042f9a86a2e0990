import ast
from pathlib import Path

import pytest

import collatekit
from tests.support import run_python

LAYERS = [
    ["__init__", "__main__"],
    ["overlay", "integrations", "inspection"],
    ["data"],
    ["tokenization_utils_base"],
    ["_mirror"],
    ["collators"],
    ["attention", "packing"],
    ["objectives"],
    ["randomness"],
    ["columns"],
    ["backends", "hidden_state", "tokenizer_protocol"],
]
FRAMEWORKS = {"torch", "tensorflow", "jax", "mlx"}


def test_the_public_names():
    collators = "CausalLM LanguageModeling MultipleChoice PermutationLanguageModeling SOP Seq2Seq SpanCorruption"
    collators += " TokenClassification WholeWordMask"
    others = """
        Collator Ragged Random
        BatchEncoding CharSpan DataCollator DataCollatorMixin DataCollatorWithFlattening DataCollatorWithPadding
        DefaultDataCollator EpochCallback InputDataClass PaddingStrategy PreTrainedTokenizerBase PreTrainedTokenizerFast
        TensorType TokenSpan TruncationStrategy default_data_collator numpy_default_data_collator
        pad_without_fast_tokenizer_warning show tf_default_data_collator torch_default_data_collator
    """
    expected = {*others.split(), *(f"DataCollatorFor{name}" for name in collators.split())}
    assert {name for name in collatekit.__all__ if hasattr(collatekit, name)} == expected


def test_importing_and_collating_for_numpy_imports_no_framework():
    code = f"""
        import sys
        from collatekit import *
        import collatekit
        from tests.support import tiny_tokenizer
        DataCollatorForLanguageModeling(tiny_tokenizer(collatekit), seed=0, return_tensors="np")([[5]])
        print(sorted({FRAMEWORKS | {"transformers"}} & sys.modules.keys()))
    """
    assert run_python(code=code).stdout == "[]\n"


@pytest.mark.parametrize(
    ("framework", "package"), [("pt", "torch"), ("tf", "tensorflow"), ("jax", "jax"), ("mlx", "mlx")]
)
def test_a_missing_framework_names_its_extra(framework, package):
    code = (
        f"import sys, collatekit; sys.modules[{package!r}] = None; collatekit.BatchEncoding({{}}, None, {framework!r})"
    )
    assert f"Install the extra collatekit[{package}]" in run_python(code=code, check=False).stderr


def test_imports_point_down_and_frameworks_stay_in_backends():
    root = Path(collatekit.__file__).parent
    height = {name: -index for index, names in enumerate(LAYERS) for name in names}
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module:
                assert height[node.module.partition(".")[0]] < height[parts[0]], path
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                forbidden = {"transformers"} | (set() if parts[0] == "backends" else FRAMEWORKS)
                assert not forbidden & {name.partition(".")[0] for name in names}, path
