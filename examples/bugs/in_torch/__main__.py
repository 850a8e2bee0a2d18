import argparse

from examples.bugs.in_torch import BUGS

parser = argparse.ArgumentParser("python -m examples.bugs.in_torch")
parser.add_argument("name", choices=BUGS)
parser.add_argument("--fixed", action="store_true", help="run the twin that doesn't have the bug")
args = parser.parse_args()
BUGS[args.name](args.fixed)
