"""Lets the command line run as ``python -m fmdscale``."""

from fmdscale.cli import main

if __name__ == "__main__":
    main()
