"""python -m distfp8 doctor"""

import argparse
import sys

from distfp8 import doctor


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m distfp8", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "print the versions, build and devices, and check the backends; under a launcher, the transports too"
    commands.add_parser("doctor", help=about, description=about)
    parser.parse_args()
    sys.exit(0 if doctor.examine() else 1)


if __name__ == "__main__":
    main()
