import libcst as cst
from libcst import matchers as m

from ..editing import Source, call_to, code

RELEASE = "4.41.2"
FILE = "tokenization_utils_base.py"
TEST = "tests/tokenization/test_batch_encoding_none.py"

PLACE = "BatchEncoding.to"
OVER_ITEMS = m.CompFor(m.Tuple([m.Element(m.Name()), m.Element(m.Name())]), call_to("self.data.items"), ifs=[])


def is_there(source: Source) -> bool:
    # Every later release guards the move in one of these ways.
    return source.has(PLACE, m.CompIf() | m.IfExp())


def apply(source: Source) -> None:
    def skip_none(loop: cst.CompFor) -> cst.CompFor:
        value = code(cst.ensure_type(loop.target, cst.Tuple).elements[1].value)
        return loop.with_changes(ifs=[cst.CompIf(cst.parse_expression(f"{value} is not None"))])

    source.replace(PLACE, OVER_ITEMS, "a comprehension over its items", skip_none)
