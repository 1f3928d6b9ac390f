"""`python -m polykern`."""

from polykern.cli import main

if __name__ == "__main__":
    main()
