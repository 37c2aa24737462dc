import sys

from torchdist.cli import main

sys.exit(main())
