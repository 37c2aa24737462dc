"""`python -m torchdist` is the `torchdist` command."""

import sys

from torchdist.cli import main

sys.exit(main())
