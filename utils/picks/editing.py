"""Finding a place in upstream's source by its structure, and putting our own text there."""

import subprocess
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst
from libcst import matchers as m

LINE_LENGTH = 119  # upstream's


class PickError(Exception):
    """Why a pick cannot be made. The message continues a sentence."""


def dotted(name: str) -> Any:
    """A matcher for a name such as `np.random.binomial`."""
    owner, _, last = name.rpartition(".")
    return m.Attribute(dotted(owner), m.Name(last)) if owner else m.Name(last)


def call_to(*names: str) -> Any:
    return m.Call(m.OneOf(*map(dotted, names)))


def code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def with_argument(call: cst.Call, argument: str) -> cst.Call:
    added = cst.ensure_type(cst.parse_expression(f"f({argument})"), cst.Call).args
    return call.with_changes(args=[*call.args, *added])


def _statements(text: str) -> list[Any]:
    # Parsed inside a block, which keeps a leading blank line or comment with the first statement.
    block = cst.parse_statement("if True:\n" + textwrap.indent(textwrap.dedent(text.removeprefix("\n")), "    "))
    return list(cst.ensure_type(block, cst.If).body.body)


class Source:
    """One file. A `place` is the name of a class, or `Class.method`."""

    def __init__(self, path: str, text: str, release: str) -> None:
        self._path, self._release, self._original = path, release, text
        try:
            self._module = cst.parse_module(text)
        except cst.ParserSyntaxError as error:
            raise PickError(f"{path} does not parse at line {error.raw_line}") from None

    @property
    def text(self) -> str:
        """The file, with upstream's formatter run on just those new lines that are too long for it."""
        text, old = self._module.code, set(self._original.splitlines())
        for number, line in reversed(list(enumerate(text.splitlines(), 1))):
            if len(line) > LINE_LENGTH and line not in old:
                options = ["--isolated", f"--line-length={LINE_LENGTH}", f"--range={number}-{number + 1}", "-"]
                command = [sys.executable, "-m", "ruff", "format", *options]
                text = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout.decode()
        return text

    def _moved(self, what: str) -> PickError:
        return PickError(f"the code has moved: {what} in {self._path}. This pick was written for {self._release}")

    def _find(self, place: str) -> Any:
        node: Any = self._module
        for name in place.split("."):
            body = node.body if node is self._module else node.body.body
            node = next((child for child in body if m.matches(child, self._named(name))), None)
            if node is None:
                raise self._moved(f"there is no {place}")
        return node

    @staticmethod
    def _named(name: str) -> Any:
        return m.ClassDef(m.Name(name)) | m.FunctionDef(m.Name(name))

    def _put(self, old: Any, new: Any) -> None:
        self._module = cst.ensure_type(self._module.deep_replace(old, new), cst.Module)

    def has(self, place: str, pattern: Any) -> bool:
        return bool(m.findall(self._find(place), pattern))

    def require(self, place: str, pattern: Any, what: str, count: int = 1) -> Sequence[Any]:
        found = m.findall(self._find(place), pattern)
        if len(found) != count:
            raise self._moved(f"{place} should have {what} {count} time(s), but has it {len(found)} time(s)")
        return found

    def replace(self, place: str, pattern: Any, what: str, change: Callable[[Any], Any], count: int = 1) -> None:
        """Change each match, of which there have to be exactly `count`."""
        self.require(place, pattern, what, count)
        old = self._find(place)
        self._put(old, m.replace(old, pattern, lambda node, _: change(node)))

    def insert(self, place: str, text: str, *, before: Any = None, after: Any = None) -> None:
        """Add statements to a body: before its first statement that matches, after its last, or else at its end."""
        block = self._find(place).body
        pattern = after if before is None else before
        hits = [index for index, child in enumerate(block.body) if pattern is None or m.matches(child, pattern)]
        if not hits:
            raise self._moved(f"{place} has nowhere to take new lines")
        index = hits[-1] + 1 if before is None else hits[0]
        self._put(block, block.with_changes(body=[*block.body[:index], *_statements(text), *block.body[index:]]))

    def add_import(self, name: str) -> None:
        """Add `import name` among the file's first plain imports, in alphabetical order."""
        body = list(self._module.body)
        for index, line in enumerate(body):
            if m.matches(line, m.SimpleStatementLine([m.Import()])):
                later = code(line.with_changes(leading_lines=[])).split()[1]
                if later > name:
                    new = cst.parse_statement(f"import {name}").with_changes(leading_lines=line.leading_lines)
                    body[index : index + 1] = [new, line.with_changes(leading_lines=[])]
                if later >= name:
                    self._module = self._module.with_changes(body=body)
                    return
        raise self._moved(f"there is no place for import {name}")

    def document_argument(self, place: str, text: str) -> None:
        """Add to the end of the `Args:` section of a class's docstring."""
        for docstring in m.findall(self._find(place).body.body[0], m.SimpleString()):
            head, marker, rest = cst.ensure_type(docstring, cst.SimpleString).value.partition("Args:\n")
            arguments, gap, tail = rest.partition("\n\n")
            if gap:
                entry = textwrap.indent(textwrap.dedent(text).strip(), " " * 8)
                self._put(docstring, cst.SimpleString(f"{head}{marker}{arguments}\n{entry}{gap}{tail}"))
                return
        raise self._moved(f"{place} has no docstring with an Args section")
