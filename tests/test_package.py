import ast
import collections
import functools
import graphlib
from pathlib import Path

import pytest

import collatekit
from tests.support import run_python

OUTER = [["__main__"], ["__init__"], ["migrations"], ["inspection"], ["overlay"], ["trainer"]]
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
    ["guesses", "version"],
]
ROOT = Path(collatekit.__file__).parent
FRAMEWORKS = {"torch", "tensorflow", "jax", "mlx"}


def test_the_public_names_beside_the_collators():
    expected = """
        Batch Report Collator Ragged Random PackedDataset TokenBudgetSampler pack audit tokenize_chats unpad
        pairs_for_trl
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


MODULES = {path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
NODES = {parts: list(ast.walk(tree)) for parts, tree in MODULES.items()}


def imports(parts, nodes):
    """The path of each module that these nodes import. Ours begin with "collatekit"."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ("collatekit", *parts[: len(parts) - node.level]) if node.level else ()
            path = (*package, *filter(None, (node.module or "").split(".")))
            # In `from . import name`, the name may be a module.
            for inner in ((*path, one.name) for one in node.names):
                yield inner if {inner[1:], (*inner[1:], "__init__")} & MODULES.keys() else path


@functools.cache
def our_imports(parts):
    """All count, also in a function or for annotations. Only an annotation may take a public name from the package."""
    tree = MODULES[parts]
    guards = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    public = {node for guard in guards for node in guard.body if getattr(node, "module", None) == "collatekit"}
    paths = (path[1:] for path in imports(parts, set(NODES[parts]) - public) if path[0] == "collatekit")
    return {path if path in MODULES else (*path, "__init__") for path in paths}


def test_imports_point_down():
    height = {name: -index for index, names in enumerate(OUTER + MIRROR + CORE) for name in names}
    pairs = [(parts, used) for parts in MODULES for used in our_imports(parts) if used[0] != parts[0]]
    upwards = [(parts, used) for parts, used in pairs if height[used[0]] >= height[parts[0]]]
    assert len(pairs) > 300 and upwards == []


def test_there_is_no_import_circle():
    graphlib.TopologicalSorter({parts: our_imports(parts) - {parts} for parts in MODULES}).prepare()


def test_frameworks_are_imported_only_by_code_that_holds_their_objects():
    """Another test shows that `import collatekit` reaches none of these imports."""
    users = collections.defaultdict(set)
    for parts, nodes in NODES.items():
        for path in imports(parts, nodes):
            users[path[0]].add(parts[0])
    assert users["gc"] == {"guesses"} and not users["dis"]
    with_a_model = {"models", "unpadding", "trainer"}
    assert users["tensorflow"] == users["jax"] == users["mlx"] == {"backends"}
    assert users["torch"] <= {"backends", *with_a_model}
    assert users["transformers"] | users["accelerate"] | users["trl"] | users["peft"] <= {"inspection", *with_a_model}


def test_only_one_module_reads_frames():
    def reads_frames(nodes):
        return any(getattr(node, "attr", None) in ("currentframe", "_getframe", "f_back") for node in nodes)

    assert [parts for parts, nodes in NODES.items() if reads_frames(nodes)] == [("guesses",)]


def test_no_two_files_or_classes_of_the_core_share_a_name():
    core = {parts: tree for parts, tree in MODULES.items() if any(parts[0] in names for names in CORE)}
    files = [parts[-1] for parts in core if parts[-1] != "__init__"]
    classes = [node.name for tree in core.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(files + classes).items() if count > 1] == []
