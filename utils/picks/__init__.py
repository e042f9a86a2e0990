"""One folder for each pick, with `change.py`, `regression_test.py` and `message.txt`. See CONTRIBUTING.md."""

import importlib
from pathlib import Path

from .checkout import Checkout
from .editing import PickError, Source


class Pick:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._change = importlib.import_module(f"{__name__}.{folder.name}.change")
        self.name = folder.name.replace("_", "-")
        self.release: str = self._change.RELEASE
        self.test_path: str = self._change.TEST
        self.message = (folder / "message.txt").read_text()
        self.subject = self.message.partition("\n")[0]

    def files(self, checkout: Checkout) -> dict[str, str]:
        """The text of each file that the commit changes or adds."""
        path = f"src/transformers/{self._change.FILE}"
        text = checkout.read(path)
        if text is None:
            raise PickError(f"HEAD has no {path}, so the code has moved or this is no checkout of transformers")
        source = Source(path, text, self.release)
        if self._change.is_there(source):
            raise PickError(f"the fix is already there, in {path}")
        self._change.apply(source)
        if checkout.read(self.test_path) is not None:
            raise PickError(f"{self.test_path} exists already, and would be overwritten")
        return {path: source.text, self.test_path: (self._folder / "regression_test.py").read_text()}


def all_picks() -> dict[str, Pick]:
    picks = [Pick(change.parent) for change in sorted(Path(__file__).parent.glob("*/change.py"))]
    return {pick.name: pick for pick in picks}
