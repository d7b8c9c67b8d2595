"""`python -m tempsae_cli`, and so `torchrun -m tempsae_cli`."""

from .main import main

raise SystemExit(main())
