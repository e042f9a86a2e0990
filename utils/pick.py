"""Make one of collatekit's fixes a commit in a git checkout of transformers, on the branch collatekit/NAME."""

import argparse
import sys
from pathlib import Path

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from utils.picks import Pick, all_picks
from utils.picks.checkout import Checkout
from utils.picks.editing import PickError


def state(pick: Pick, checkout: Checkout) -> str:
    try:
        pick.files(checkout)
    except PickError as error:
        return f"does not apply: {error}"
    return "applies"


def main() -> None:
    picks = all_picks()
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [--diff] NAME CHECKOUT | --list [CHECKOUT]")
    parser.add_argument("arguments", nargs="*", metavar="NAME CHECKOUT", help=f"NAME is one of {', '.join(picks)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--list", action="store_true", help="show the picks and, with a checkout, which of them apply")
    mode.add_argument("--diff", action="store_true", help="print the change, and make none")
    options = parser.parse_intermixed_args()

    if options.list and len(options.arguments) < 2:
        checkouts = [Checkout(Path(path)) for path in options.arguments]
        for pick in picks.values():
            print(f"{pick.name:<30}{pick.release:<8}{pick.subject}")
            for checkout in checkouts:
                print(f"    {state(pick, checkout)}")
        return
    if options.list or len(options.arguments) != 2:
        parser.error("give a NAME and a CHECKOUT, or --list and at most a CHECKOUT")
    name, path = options.arguments
    if name not in picks:
        parser.error(f"there is no pick named {name!r}. Choose from {', '.join(picks)}")

    checkout = Checkout(Path(path))
    if options.diff:
        print(checkout.diff(picks[name].files(checkout)), end="")
        return
    checkout.require_clean()
    branch = f"collatekit/{name}"
    checkout.commit_to_new_branch(branch, picks[name].files(checkout), picks[name].message)
    print(f"Made the branch {branch}, one commit ahead of HEAD. Your own branch and files are as they were.")


if __name__ == "__main__":
    try:
        main()
    except PickError as error:
        sys.exit(f"Nothing was changed: {error}.")
