"""The stand-in's streams, and its search for races between them: each planted one beside the code that is right."""

import threading

import pytest
import torch

from tests import cuda_standin
from tests.cuda_standin import hazards

if not cuda_standin.is_installed():
    pytest.skip("is about the CUDA stand-in", allow_module_level=True)

from tests.cuda_standin.installed import note_use, take_hazards

pytestmark = pytest.mark.every_case


def kinds_found():
    return [hazard.split(":")[0] for hazard in take_hazards()]


def ready(size=8):
    """A tensor of the current stream that any other may use."""
    tensor = torch.ones(size)
    torch.cuda.synchronize()
    return tensor


def test_streams_are_told_apart():
    main, side, far = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream(1)
    assert main == torch.cuda.default_stream() and main.cuda_stream == 0
    assert len({each.cuda_stream for each in (main, side, far, torch.cuda.Stream())}) == 4
    with torch.cuda.stream(side), torch.cuda.stream(far):
        assert (torch.cuda.current_stream(0), torch.cuda.current_stream()) == (side, far)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream(0)))
        thread.start()
        thread.join()
    assert seen == [main] and torch.cuda.current_stream() == main and torch.cuda.current_stream(1).cuda_stream == 0


def through_a_third(first, second):
    (third := torch.cuda.Stream()).wait_stream(first)
    second.wait_stream(third)


WAITS = {
    "stream": lambda first, second: second.wait_stream(first),
    "event": lambda first, second: second.wait_event(first.record_event()),
    "a third stream": through_a_third,
    "host, for the stream": lambda first, second: first.synchronize(),
    "host, for an event": lambda first, second: first.record_event().synchronize(),
    "host, for the device": lambda first, second: torch.cuda.synchronize(),
    "item": lambda first, second: torch.ones(1).item(),
    "download": lambda first, second: torch.ones(1).cpu(),
}
NO_WAITS = {
    "none": lambda first, second: None,
    "the wrong way": lambda first, second: first.wait_stream(second),
    "the other device": lambda first, second: torch.cuda.synchronize(1),
    "a download that does not block": lambda first, second: torch.ones(1).to("cpu", non_blocking=True),
}
USES = {"read": torch.Tensor.neg, "write": torch.Tensor.neg_}


@pytest.mark.parametrize("wait", WAITS | NO_WAITS)
@pytest.mark.parametrize(("first", "second"), [(first, second) for first in USES for second in USES])
def test_two_uses(first, second, wait):
    x, side = ready(), torch.cuda.Stream()
    USES[first](x)
    (WAITS | NO_WAITS)[wait](torch.cuda.current_stream(), side)
    with torch.cuda.stream(side):
        USES[second](x)
    assert kinds_found() == ["race"] * (wait in NO_WAITS and "write" in (first, second))


def test_an_event_covers_only_the_work_before_it():
    x, side = ready(), torch.cuda.Stream()
    side.wait_event(torch.cuda.current_stream().record_event())
    x.neg_()
    with torch.cuda.stream(side):
        x.neg()
    assert kinds_found() == ["race"]


@pytest.mark.parametrize(("start", "expected"), [(4, []), (3, ["race"])])
def test_parts_of_one_allocation(start, expected):
    x = ready()
    x[:4].neg_()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[start:].neg_()
    assert kinds_found() == expected


def test_new_memory_may_still_be_in_use_on_its_own_stream():
    ready().neg_()
    x = torch.empty(8)
    with torch.cuda.stream(torch.cuda.Stream()):
        x.zero_()
    assert kinds_found() == ["race"]


@pytest.mark.parametrize("origin", ["the allocator", "a kernel"])
@pytest.mark.parametrize("care", ["none", "record", "record another", "wait before", "wait after", "keep a view"])
def test_freeing_what_another_stream_uses(origin, care):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    x = torch.ones(8) if origin == "the allocator" else torch.ones(8, 8).sum(0)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        x.neg()
    if care.startswith("record"):
        x.record_stream(side if care == "record" else torch.cuda.Stream())
    if care == "wait before":
        main.wait_stream(side)
    x = x[:1] if care == "keep a view" else None
    if care == "wait after":
        main.wait_stream(side)
    torch.ones(8)
    assert kinds_found() == ["freed in use"] * (care in ("none", "record another"))


def test_autograd_runs_each_node_on_its_stream_and_orders_them():
    main, side, seen = torch.cuda.current_stream(), torch.cuda.Stream(), []
    p = ready().requires_grad_()
    with torch.cuda.stream(side):
        hidden = p * 2
    main.wait_stream(side)
    output = hidden * 3
    for tensor in (output, hidden):
        tensor.register_hook(lambda _: seen.append(torch.cuda.current_stream()))
    output.sum().backward()
    assert p.grad.tolist() == [6] * 8 and seen == [main, side] and not take_hazards()


@pytest.mark.parametrize(("writes", "then", "expected"), [(True, "read", 1), (False, "read", 0), (False, "write", 1)])
def test_a_use_by_raw_address(writes, then, expected):
    x = ready()
    with torch.cuda.stream(torch.cuda.Stream()):
        note_use(x.data_ptr() + 31, writes)
    USES[then](x[:1])
    assert kinds_found() == ["race"] * expected


def test_a_hazard_is_a_failure(request):
    assert request.config.pluginmanager.is_registered(hazards)
    x = torch.ones(8)
    failure = pytest.raises(AssertionError, match=r"aten::neg.* reads 32 bytes without waiting for .* on stream 0")
    with failure, hazards.forbidden(), torch.cuda.stream(torch.cuda.Stream()):
        x.neg()
