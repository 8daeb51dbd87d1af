"""`python -m relvit_keras` is the `relvit` command."""

from relvit_keras.cli.main import main

raise SystemExit(main())
