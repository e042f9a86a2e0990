import libcst as cst
from libcst import matchers as m

from ..editing import Source, call_to, dotted, with_argument

RELEASE = "4.49.0"
FILE = "data/data_collator.py"
TEST = "tests/trainer/test_data_collator_seed.py"

CLASS = "DataCollatorForLanguageModeling"

ARGUMENT = """
    seed (`int`, *optional*):
        Gives this class a generator of its own. Each PyTorch DataLoader worker adds its id to the seed.
"""
FIELDS = """
    seed: Optional[int] = None

    generator = None
    _generator_owner = None
"""
METHODS = """

    def get_generator(self, seed, return_tensors=None):
        framework = return_tensors or self.return_tensors
        if framework == "tf":
            import tensorflow as tf

            return tf.random.Generator.from_seed(seed)
        if framework == "np":
            return np.random.default_rng(seed)
        import torch

        return torch.Generator().manual_seed(seed)

    def create_rng(self, return_tensors=None):
        offset = 0
        if multiprocessing.current_process().name != "MainProcess":
            worker = sys.modules["torch"].utils.data.get_worker_info() if "torch" in sys.modules else None
            if worker is None:
                raise ValueError(
                    "This child process is no PyTorch DataLoader worker, so with `seed` it would draw the same "
                    "masks as its siblings. Use a DataLoader, or leave `seed` out."
                )
            offset = worker.id
        self.generator = self.get_generator(self.seed + offset, return_tensors)
        self._generator_owner = (os.getpid(), return_tensors or self.return_tensors)

    def _ensure_rng(self, framework):
        # A generator that came from another process would repeat that process's draws
        if self.seed is not None and self._generator_owner != (os.getpid(), framework):
            self.create_rng(framework)

    def __getstate__(self):
        return {**self.__dict__, "generator": None, "_generator_owner": None}
"""
NUMPY_SOURCE = """
    rng = self.generator or np.random
    randint = rng.integers if self.generator else rng.randint
"""


def is_there(source: Source) -> bool:
    return source.has(CLASS, m.AnnAssign(m.Name("seed")))


def apply(source: Source) -> None:
    for name in ("multiprocessing", "os", "sys"):
        source.add_import(name)
    source.document_argument(CLASS, ARGUMENT)
    source.insert(CLASS, FIELDS, after=m.SimpleStatementLine([m.AnnAssign()]))
    source.insert(CLASS, METHODS, after=m.FunctionDef(m.Name("__post_init__")))
    for framework, prefix in (("pt", "torch"), ("tf", "tf"), ("np", "numpy")):
        source.insert(f"{CLASS}.{prefix}_call", f'self._ensure_rng("{framework}")', after=m.If(call_to("isinstance")))

    def rename(place: str, old: str, new: str, count: int = 1) -> None:
        source.replace(f"{CLASS}.{place}", dotted(old), old, lambda _: cst.parse_expression(new), count)

    def hand_over(place: str, names: list[str], argument: str, count: int) -> None:
        source.replace(f"{CLASS}.{place}", call_to(*names), "a draw", lambda call: with_argument(call, argument), count)

    hand_over("torch_mask_tokens", ["torch.bernoulli", "torch.randint"], "generator=self.generator", 4)

    source.insert(f"{CLASS}.numpy_mask_tokens", NUMPY_SOURCE, before=m.SimpleStatementLine([m.Assign()]))
    rename("numpy_mask_tokens", "np.random.binomial", "rng.binomial", 3)
    rename("numpy_mask_tokens", "np.random.randint", "randint")

    hand_over("tf_mask_tokens", ["self.tf_bernoulli"], "self.generator", 3)
    rename("tf_mask_tokens", "tf.random.uniform", "(self.generator or tf.random).uniform")
    rename("tf_bernoulli", "tf.random.uniform", "(generator or tf.random).uniform")
    optional = cst.Param(
        cst.Name("generator"), default=cst.Name("None"), equal=cst.AssignEqual(*[cst.SimpleWhitespace("")] * 2)
    )
    source.replace(
        f"{CLASS}.tf_bernoulli",
        m.Parameters(),
        "parameters",
        lambda node: node.with_changes(params=[*node.params, optional]),
    )
