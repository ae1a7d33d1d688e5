"""`python -m tir doctor`."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tir")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "doctor", help="say what this machine has, and what to install for what it lacks"
    )
    parser.parse_args()
    from tir.doctor import examine

    return 0 if examine() else 1


if __name__ == "__main__":
    sys.exit(main())
