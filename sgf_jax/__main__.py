"""`python -m sgf_jax` is the `sgf` command."""

import sys

from sgf_jax.cli.main import main

sys.exit(main())
