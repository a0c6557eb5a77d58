"""Timing a contender against its rivals, in turns, so that a noisy machine slows all alike."""

import gc
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench.contenders import ADAMW, MAX_NORM
from bench.workloads import Weights, count, pattern


def finish(device):
    if device != "cpu":
        torch.cuda.synchronize()


def race(benchmark, device, rounds, contender, **rivals):
    """Each is a pair of functions: one to prepare a round, and one to time. Medians go into `extra_info`."""
    samples = {name: [] for name in rivals}

    def rivals_turn():
        for name, (prepare, run) in rivals.items():
            prepare()
            finish(device)
            started = time.perf_counter()
            run()
            finish(device)
            samples[name].append(time.perf_counter() - started)
        contender[0]()
        finish(device)

    def contenders_turn():
        contender[1]()
        finish(device)

    gc.collect()
    benchmark.pedantic(contenders_turn, setup=rivals_turn, rounds=rounds, warmup_rounds=1)
    benchmark.extra_info["rivals"] = {name: statistics.median(times[-rounds:]) for name, times in samples.items()}


def in_subprocess(benchmark, *arguments, env=None):
    """These need processes of their own. The figures are in `extra_info`; the benchmark's own time means little."""

    def run():
        command = [sys.executable, "-m", *map(str, arguments)]
        done = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parent.parent, env=env, timeout=1800
        )
        benchmark.extra_info.update(json.loads(done.stdout.splitlines()[-1]))

    benchmark.pedantic(run, rounds=1)
    return benchmark.extra_info


class Entrant:
    """A contender on a set of parameters."""

    def __init__(self, contender, shapes, device):
        self.shapes, self.device = shapes, device
        self.model = Weights(shapes, device, contender.dtype)
        self.contender, self.loss = contender.build(self.model, device), self.model()
        self.held = []

    def update_stage(self):
        """On the large sets, returning the gradients' memory to the system is left out: it is no pass over it."""
        if count(self.shapes) < 10**7:
            return lambda: self.contender.accumulate(self.loss, 1), self.contender.update

        def backward():
            self.held.clear()
            hooks = [p.register_post_accumulate_grad_hook(self._hold) for p in self.model.parameters()]
            self.contender.accumulate(self.loss, 1)
            for hook in hooks:
                hook.remove()

        return backward, self.contender.update

    def _hold(self, parameter):
        self.held.append(parameter.grad.untyped_storage())

    def window(self, micro_batches):
        return lambda: None, lambda: self.contender.close_window(self.loss, micro_batches)

    def backward_passes(self, micro_batches):
        """What a window costs at the least. 16-bit gradients must not be summed by autograd, so they are dropped."""

        def run():
            for index in range(micro_batches):
                self.loss.backward(retain_graph=True)
                if self.contender.dtype is not torch.float32 or index == micro_batches - 1:
                    for parameter in parameters:
                        parameter.grad = None

        parameters = list(self.model.parameters())
        return lambda: None, run

    def checked(self):
        """Takes a first update of two micro-batches, and compares it with AdamW's formula in float64."""
        self.contender.close_window(self.loss, 2)
        squares = {
            shape: float(slope.float().square().sum(dtype=torch.float64)) for shape, slope in self.model.slopes.items()
        }
        factor = min(1, MAX_NORM / (sum(squares[shape] for shape in self.shapes) ** 0.5 + 1e-6))
        contender, moments = self.contender, self.contender.first_moments()
        for index, weight in enumerate(contender.fp32_weights()):
            head = (min(weight.numel(), 254),)
            g, p = factor * pattern(head, 11, self.device).double(), pattern(head, 5, self.device).double()
            p = p * (1 - ADAMW["lr"] * ADAMW["weight_decay"]) - ADAMW["lr"] * g / (g.abs() + ADAMW["eps"])
            found = weight.detach().flatten()[: len(p)].double()
            torch.testing.assert_close(found, p, rtol=0, atol=contender.weight_error)
            # Adam hides a wrong factor from the weights, but not from its moments. torch's own norm is up to 2% off.
            if moments is not None:
                found, expected = moments[index].flatten()[: len(g)].to(g), (1 - ADAMW["betas"][0]) * g
                torch.testing.assert_close(found, expected, rtol=contender.moment_error, atol=0)
        return self


def streaming(shapes, device):
    """The limit: moves as many bytes as two passes of AdamW do, 20 read and 12 written per parameter."""
    size = count(shapes)
    both, read, alone = (torch.ones(length, device=device) for length in (2 * size, 2 * size, size))

    def run():
        both.add_(read)
        alone.neg_()

    return lambda: None, run
