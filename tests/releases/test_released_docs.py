"""The examples in the docs of earlier releases still run, and print what those docs show."""

import json
import re
import runpy

import pytest
import transformers

from tests.releases.record_docs import STORED, programs, without_logs

pytestmark = pytest.mark.slow


def released():
    """Programs that today's docs still have are left out, since the tests of the docs run them."""
    current = list(programs().values())
    for path in sorted(STORED.glob("docs-*.json")):
        stored = json.loads(path.read_text())
        for name, program in stored["programs"].items():
            if program not in current:
                yield pytest.param(name, program, stored["files"], id=f"{path.stem} {name}")


def without_advice(printed):
    """The changelog of 0.4.0 says that the audit words these lines differently."""
    return re.sub(r"^(  Row \d+|  Fix|Not checked):.*", r"\1", printed, flags=re.MULTILINE)


@pytest.fixture
def short_llama(monkeypatch):
    """Two of the pretrained model's thirty layers, so that a training step is quick."""
    load = transformers.PreTrainedConfig.get_config_dict

    def load_short(*arguments, **options):
        settings, rest = load(*arguments, **options)
        return settings | {"num_hidden_layers": 2} if settings.get("model_type") == "llama" else settings, rest

    monkeypatch.setattr(transformers.PreTrainedConfig, "get_config_dict", staticmethod(load_short))


@pytest.mark.usefixtures("short_llama")
@pytest.mark.parametrize(("name", "program", "files"), list(released()))
def test_a_released_example_runs(name, program, files, tmp_path, monkeypatch, capsys):
    for file, content in files.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(content.encode("latin-1"))
    (tmp_path / "example.py").write_text(program["code"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    runpy.run_path("example.py", run_name="__main__")
    if program["output"] is not None:
        assert without_advice(without_logs(capsys.readouterr().out)) == without_advice(program["output"])
