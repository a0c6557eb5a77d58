"""The modules that release 0.1.0 defined its classes in. A pickle names them, and must go on loading."""

import sys

from ampstep.core import weak_hook

for _name in ("adaptive_clip", "clipping", "decay", "diagnosis", "precision", "scaling"):
    sys.modules[f"ampstep.{_name}"] = sys.modules["ampstep"]
sys.modules["ampstep.weak_hook"] = weak_hook
