#!/usr/bin/env python3
"""`xopt convert`, for a checkout in which tf_xopt itself is not installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from tf_xopt.cli.main import main

    sys.exit(main(["convert", *sys.argv[1:]]))
