import sys

from lockstep_cli.main import main

sys.exit(main())
