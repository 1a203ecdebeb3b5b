"""Runs the `sparsa` command as `python -m sparsa`."""

from sparsa.cli import main

if __name__ == "__main__":
    main()
