import sys

from lockstep.agent.entry import main

if __name__ == "__main__":
    sys.exit(main())
