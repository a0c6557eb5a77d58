"""Finding a setting that differs between ranks, with collectives whose sizes cannot differ."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ampstep.engines.choice import Largest
from ampstep.errors import UnsupportedError


class Topic(NamedTuple):
    """Settings by name, and what to do if one of them differs. They are compared as text."""

    settings: Mapping[str, object]
    fix: str


def digest(text: str) -> list[int]:
    """A 48-bit hash of `text` as two numbers, which stay exact also on a device that sends them as fp32."""
    hashed = hashlib.blake2b(text.encode(), digest_size=6).digest()
    return [int.from_bytes(half, "little") for half in (hashed[:3], hashed[3:])]


def is_same_everywhere(text: str, largest: Largest) -> bool:
    high, low = digest(text)
    most_high, most_low, minus_least_high, minus_least_low = largest([high, low, -high, -low])
    return (most_high, most_low) == (-minus_least_high, -minus_least_low)


def compare(topics: Sequence[Topic], rank: int, size: int, largest: Largest) -> None:
    """Raises the same error on all ranks if a setting differs. If none does, it takes one small all-reduce."""
    own = [{name: str(value) for name, value in topic.settings.items()} for topic in topics]
    if is_same_everywhere(json.dumps(own, sort_keys=True), largest):
        return
    message = _difference(topics, json.loads(_broadcast(json.dumps(own), rank == 0, largest)), own, rank)
    (minus_first_to_differ,) = largest([-rank if message else -size])
    raise UnsupportedError(_broadcast(message, rank == -minus_first_to_differ, largest))


def _difference(topics: Sequence[Topic], of_rank_0: list[dict[str, str]], own: list[dict[str, str]], rank: int) -> str:
    """A message about the first setting that differs from rank 0's, or "" if none does."""
    for topic, theirs, ours in zip(topics, of_rank_0, own, strict=True):
        for name in theirs | ours:
            if ours.get(name) != theirs.get(name):
                return (
                    f"The ranks disagree on {name}: rank 0 has {theirs.get(name, 'none')}, and rank {rank} has "
                    f"{ours.get(name, 'none')}. Nothing was changed. {topic.fix}"
                )
    return ""


def _broadcast(text: str, is_sender: bool, largest: Largest) -> str:
    """Sends `text` to all ranks. torch's broadcast of objects unpickles, and needs the current device to be set."""
    sent = text.encode() if is_sender else b""
    (length,) = largest([len(sent)])
    return bytes(map(int, largest(list(sent.ljust(int(length), b"\0"))))).decode()
