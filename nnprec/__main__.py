"""`python -m nnprec` is the `nnprec` command."""

from nnprec.cli import main

main()
