"""`python -m dlctl` runs the dlctl command."""

from dlctl.cli.app import main

main()
