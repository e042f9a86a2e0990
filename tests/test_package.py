import ast
import re
from pathlib import Path

import pytest

import collatekit
from tests.support import run_python

OUTER = [["__init__", "__main__"], ["migrations"], ["inspection"], ["overlay"], ["trainer"]]
MIRROR = [["data"], ["tokenization_utils_base"], ["_mirror"]]
CORE = [
    ["chat", "collators", "packing"],
    ["unpadding"],
    ["models"],
    ["layout"],
    ["objectives"],
    ["randomness"],
    ["rows"],
    ["errors"],
    ["backends", "rehearsal", "pickles", "tokenizer_protocol"],
    ["call_stack"],
]
ROOT = Path(collatekit.__file__).parent
FRAMEWORKS = {"torch", "tensorflow", "jax", "mlx"}


def test_the_public_names_beside_the_collators():
    expected = """
        Batch Report Collator Ragged Random PackedDataset TokenBudgetSampler pack audit tokenize_chats unpad
        CollatekitWarning
        BatchEncoding CharSpan DataCollator DataCollatorMixin DataCollatorWithFlattening DataCollatorWithPadding
        DefaultDataCollator EpochCallback InputDataClass PaddingStrategy PreTrainedTokenizerBase PreTrainedTokenizerFast
        TensorType TokenSpan TruncationStrategy default_data_collator numpy_default_data_collator
        pad_without_fast_tokenizer_warning show tf_default_data_collator torch_default_data_collator
    """
    names = {name for name in collatekit.__all__ if hasattr(collatekit, name)}
    assert {name for name in names if not name.startswith("DataCollatorFor")} == set(expected.split())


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


def modules():
    for path in ROOT.rglob("*.py"):
        yield path.relative_to(ROOT).with_suffix("").parts, path.read_text()


def test_imports_point_down_and_frameworks_stay_in_backends():
    height = {name: -index for index, names in enumerate(OUTER + MIRROR + CORE) for name in names}
    for parts, source in modules():
        tree = ast.parse(source)
        guards = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
        for node in set(ast.walk(tree)) - {node for guard in guards for node in guard.body}:
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module:
                assert height[node.module.partition(".")[0]] < height[parts[0]], parts
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                forbidden = {"transformers", "collatekit"} | (
                    set() if parts[0] in ("backends", "models", "unpadding", "trainer") else FRAMEWORKS
                )
                forbidden -= {"transformers"} if parts[0] == "trainer" and node not in tree.body else set()
                assert not forbidden & {name.partition(".")[0] for name in names}, parts


def test_the_core_has_none_of_upstreams_quirks():
    core = {name for names in CORE for name in names}
    quirks = r"[Uu]pstream|\bliteral\b|via_lists|, object\)(?!:)|dtype=object"
    branches = r"backend\.name (==|!=|in|not in)|backend is (not )?NUMPY"
    checked = [(parts, source) for parts, source in modules() if parts[0] in core]
    for parts, source in checked:
        assert not re.search(quirks if parts[0] == "backends" else f"{quirks}|{branches}", source), parts
    assert len(checked) > 30
