import sys

from samestep._cli.main import main

sys.exit(main())
