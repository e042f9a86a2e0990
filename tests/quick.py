"""The plugin of `make test-quick`. It skips each test that needs the network, an interpreter or a slow import."""

import gc
import multiprocessing.process
import os
import sys
import tempfile

import pytest

# With an empty cache, the same tests run on every machine.
_EMPTY_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_HUB_CACHE"] = _EMPTY_CACHE.name
os.environ.setdefault("EXAMPLES", "10")
gc.set_threshold(100_000)  # Importing the frameworks makes a million objects, and none is garbage.


def _skip(*_):
    pytest.skip("It needs the network, another interpreter, TensorFlow or JAX. Run make test.", allow_module_level=True)


def _watch(event, arguments):
    is_python = event == "subprocess.Popen" and os.path.basename(arguments[0]).startswith("python")
    is_slow_import = event == "import" and arguments[0] in ("tensorflow", "jax")
    if is_python or is_slow_import or event in ("os.fork", "socket.getaddrinfo", "socket.connect"):
        _skip()


sys.addaudithook(_watch)
multiprocessing.process.BaseProcess.start = _skip  # A spawned process raises no event.
