"""Also runs as a script, for Pythons that ignore the current folder, such as Windows portable's."""

import sys
from pathlib import Path

if __package__:
    from .cli.main import main
else:
    package = Path(__file__).resolve().parent
    # Without the package's own folder, whose modules would hide others of the same names.
    sys.path[:] = [str(package.parent), *(entry for entry in sys.path if Path(entry).resolve() != package)]
    from h3lean.cli.main import main

raise SystemExit(main())
