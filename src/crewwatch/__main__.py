"""`python -m crewwatch`."""

import sys

from crewwatch.cli import main

sys.exit(main())
