"""The entry point of a checkout; the installed `dpkfc` command is the same thing."""

from dpkfc.cli import main

if __name__ == "__main__":
    main()
