import sys

from ampstep.check.cli import main

if __name__ == "__main__":
    sys.exit(main())
