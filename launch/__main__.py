"""`python -m prefloop.launch`, for launchers that take a module."""

import sys

from .command import main

sys.exit(main())
