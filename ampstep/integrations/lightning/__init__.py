"""A precision plugin that runs Lightning's automatic optimization through the step. See docs/lightning.md."""

from ampstep.integrations.lightning.checkpoint_io import StreamingCheckpointIO
from ampstep.integrations.lightning.plugin import AmpStepPrecision

__all__ = ["AmpStepPrecision", "StreamingCheckpointIO"]
