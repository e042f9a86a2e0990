import libcst as cst
from libcst import matchers as m

from ..editing import Source, call_to, code, dotted

RELEASE = "5.27.1"
FILE = "data/data_collator.py"
TEST = "tests/trainer/test_data_collator_set_epoch.py"

CLASS = "DataCollatorForLanguageModeling"

STATE = """
    # In shared memory, so that `set_epoch` reaches persistent workers
    self._epoch = mp.RawValue("q", 0)
    self._generator_epoch = 0
"""
METHODS = '''

    def set_epoch(self, epoch: int):
        """
        Gives a seeded collator fresh masks for `epoch`, also in DataLoader workers. Call it before each epoch.
        """
        self._epoch.value = epoch

    def _seed_for_epoch(self, seed):
        self._generator_epoch = self._epoch.value
        if self._generator_epoch == 0:
            return seed
        # Mixed rather than added, or the next epoch would replay the next worker's masks
        parts = [seed % 2**64, self._generator_epoch, int(os.environ.get("RANK", 0))]
        return int(np.random.SeedSequence(parts).generate_state(1)[0])

    def _drop_stale_generator(self):
        if self.seed is not None and self._generator_epoch != self._epoch.value:
            self.generator = None

    def __getstate__(self):
        state = self.__dict__.copy()
        # Shared memory can only be sent to a process that is being started
        if "_epoch" in state and mp.context.get_spawning_popen() is None:
            state["_epoch"] = self._epoch.value
        return state

    def __setstate__(self, state):
        self.__dict__.update({"_epoch": 0, "_generator_epoch": 0, **state})
        if isinstance(self._epoch, int):
            self._epoch = mp.RawValue("q", self._epoch)
'''


def is_there(source: Source) -> bool:
    return source.has(CLASS, m.FunctionDef(m.Name("set_epoch")))


def apply(source: Source) -> None:
    def by_epoch(call: cst.Call) -> cst.Call:
        seed = call.args[0]
        return call.with_deep_changes(seed, value=cst.parse_expression(f"self._seed_for_epoch({code(seed.value)})"))

    # The new text needs these imports, and the check that makes a generator anew once it is dropped.
    for name in ("mp.current_process", "os.getpid"):
        source.require(f"{CLASS}.create_rng", call_to(name), name)
    source.replace(f"{CLASS}.create_rng", call_to("self.get_generator"), "a call to get_generator", by_epoch, count=2)
    for method in ("torch_call", "numpy_call"):
        renews = m.Call(m.Name("isinstance"), [m.Arg(dotted("self.generator")), m.Arg()])
        source.require(f"{CLASS}.{method}", renews, "a check of the generator's type")
        source.insert(f"{CLASS}.{method}", "self._drop_stale_generator()", before=m.If())
    source.insert(f"{CLASS}.__post_init__", STATE)
    source.insert(CLASS, METHODS, after=m.FunctionDef(m.Name("create_rng")))
