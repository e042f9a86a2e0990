"""Each public class and function lists its arguments and has an example, and the examples print what they show."""

import doctest
import enum
import inspect
import re

import pytest

import collatekit

# `DataCollator` and `InputDataClass` are type aliases, which cannot have a docstring.
PUBLIC = {name: getattr(collatekit, name) for name in collatekit.__all__}
PUBLIC = {
    name: value
    for name, value in PUBLIC.items()
    if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ != "typing"
}
MIRRORED = ["BatchEncoding", "PreTrainedTokenizerFast", "DataCollatorMixin", "DataCollatorForLanguageModeling"]
MIRRORED += ["DataCollatorForPermutationLanguageModeling", "DataCollatorForSOP", "DataCollatorForWholeWordMask"]


def own_docstring(value):
    """Not `inspect.getdoc`, which falls back on a base class."""
    return inspect.cleandoc(value.__doc__ or "")


def section(value, title):
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)*)", own_docstring(value) + "\n", re.MULTILINE)
    return found[1] if found else ""


def listed_arguments(value):
    """The names before the colon of each entry under `Args:`. Several names may share an entry."""
    entries = re.findall(r"^ {4}([*\w][*\w, ]*?)(?: \(.*\))?: +\S", section(value, "Args"), re.MULTILINE)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


def arguments(value):
    is_enum = inspect.isclass(value) and issubclass(value, enum.Enum)
    is_made_by_collatekit = value in (
        collatekit.Batch,
        collatekit.Random,
        collatekit.Report,
        collatekit.CollatekitWarning,
    )
    return set() if is_enum or is_made_by_collatekit else set(inspect.signature(value).parameters) - {"self"}


def public_members(cls):
    """The methods and properties that the class has from collatekit, by name."""
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls) if name[0] != "_" or name == "__call__"}
    functions = {name: getattr(member, "fget", getattr(member, "__func__", member)) for name, member in members.items()}
    return {
        name: function
        for name, function in functions.items()
        if inspect.isfunction(function) and function.__module__.startswith("collatekit")
    }


def documented():
    """Everything whose examples are run. A method that several classes share is there once."""
    found = {value: name for name, value in PUBLIC.items()}
    for cls in filter(inspect.isclass, PUBLIC.values()):
        found |= {function: function.__qualname__ for function in public_members(cls).values()}
    return [pytest.param(value, id=name) for value, name in found.items() if ">>>" in own_docstring(value)]


def test_the_public_names_were_found():
    assert len(PUBLIC) >= len(collatekit.__all__) - 2 and len(documented()) > 20


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_is_listed(name):
    value = PUBLIC[name]
    listed = listed_arguments(value)
    assert listed <= arguments(value), "The docstring lists an argument that does not exist."
    if inspect.isclass(value) and issubclass(value, collatekit.Collator):
        listed |= listed_arguments(collatekit.Collator)
    assert not arguments(value) - listed


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_an_example_with_output(name):
    examples = doctest.DocTestParser().get_examples(section(PUBLIC[name], "Examples?"))
    assert any(example.want for example in examples)


@pytest.mark.parametrize("value", documented())
def test_the_examples_print_what_they_show(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(own_docstring(value), {}, value.__qualname__, None, 0)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE), []
    result = runner.run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


@pytest.mark.parametrize("name", MIRRORED)
def test_the_methods_of_the_mirror_name_their_arguments(name):
    missing = {}
    for member, function in public_members(PUBLIC[name]).items():
        text = inspect.getdoc(function) or ""
        unnamed = arguments(function) - {"cls"} - listed_arguments(function) - set(re.findall(r"`(\w+)`", text))
        if unnamed or not text:
            missing[member] = unnamed
    assert not missing
