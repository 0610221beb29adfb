import sys

from quantfleet_cli.main import main

sys.exit(main())
