"""The text to learn from, as bytes."""

from pathlib import Path

import torch
from torch import Tensor

from ampstep import AmpStepError
from ampstep.demo.model import CONTEXT

# A tenth is held out, and must hold at least one row.
SHORTEST = 10 * (CONTEXT + 1)
# This is far more than the demo gets through, and it keeps a huge file or an endless pipe out of memory.
LONGEST = 2**26


def read_text(path: Path | None) -> bytes:
    """A file's bytes, in any encoding. By default the help topics of Python's own language reference."""
    if path is None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise AmpStepError("this Python has no pydoc_data, which is the default text. Pass --text FILE.") from None
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        with path.open("rb") as file:
            data = file.read(LONGEST)
    except OSError as error:
        raise AmpStepError(f"cannot read {path}: {error.strerror}. Pass a text file to --text.") from None
    if len(data) < SHORTEST:
        problem = f"is too short, at {len(data)} bytes" if data else "is empty"
        raise AmpStepError(f"{path} {problem}. Pass a file of at least {SHORTEST} bytes to --text.")
    return data


class Text:
    """Serves a text in batches whose rows have `CONTEXT + 1` bytes. The last tenth of the text is held out."""

    def __init__(self, data: bytes) -> None:
        everything = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        cut = len(data) - len(data) // 10
        self._training, self._held_out = (part.unfold(0, CONTEXT + 1, 1) for part in everything.tensor_split([cut]))

    def batch(self, rows: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return self._training[torch.randint(len(self._training), (rows,), generator=generator, device="cpu")].long()

    def held_out(self, rows: int = 128) -> Tensor:
        return self._held_out[:: max(1, len(self._held_out) // rows)][:rows].long()
