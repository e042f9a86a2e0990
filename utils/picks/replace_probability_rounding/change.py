import libcst as cst
from libcst import matchers as m

from ..editing import Source, call_to, code, dotted

RELEASE = "5.27.1"
FILE = "data/data_collator.py"
TEST = "tests/trainer/test_data_collator_replace_probability.py"

PLACE = "DataCollatorForLanguageModeling.numpy_mask_tokens"
QUOTIENT = m.BinaryOperation(dotted("self.random_replace_prob"), m.Divide())


def is_there(source: Source) -> bool:
    return source.has(
        PLACE, call_to("min", "np.clip", "np.minimum") & m.Call(args=[m.ZeroOrMore(), m.Arg(QUOTIENT), m.ZeroOrMore()])
    )


def apply(source: Source) -> None:
    source.replace(
        PLACE, QUOTIENT, "the scaled probability", lambda node: cst.parse_expression(f"min({code(node)}, 1.0)")
    )
