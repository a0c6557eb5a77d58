import sys

from ampstep.demo.cli import main

if __name__ == "__main__":
    sys.exit(main())
