from libcst import matchers as m

from ..editing import Source, dotted

RELEASE = "5.27.1"
FILE = "data/data_collator.py"
TEST = "tests/trainer/test_data_collator_missing_labels.py"

PLACE = "DataCollatorForSeq2Seq.__call__"
LABELS = m.Subscript(dotted("batch"), [m.SubscriptElement(m.Index(m.SimpleString('"labels"')))])
SETS_NONE = m.Assign([m.AssignTarget(LABELS)], m.Name("None"))


def is_there(source: Source) -> bool:
    return source.has(PLACE, LABELS) and not source.has(PLACE, SETS_NONE)


def apply(source: Source) -> None:
    branch = m.If(orelse=m.Else(m.IndentedBlock([m.SimpleStatementLine([SETS_NONE])])))
    source.replace(PLACE, branch, "an else that sets the labels to None", lambda node: node.with_changes(orelse=None))
