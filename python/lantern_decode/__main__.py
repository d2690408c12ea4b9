"""`python -m lantern_decode` is the `lantern` command, in a form that torchrun can start."""

from .cli.main import main

raise SystemExit(main())
