"""Run by test_shared.py in a process of its own, which has not touched a GPU and so may fork.

Two workers take turns, which makes the result exact. Then they run freely, and must learn.
"""

import sys

import torch
from torch import multiprocessing, nn
from torch.optim import Adam

from tests.support import make_step, mlp, mlp_loss

MODES = {"fp32": 1e-5, "fp16": 2e-3, "bf16-master": 2e-2}
TURNS, PATIENCE = 3, 300


def shared_adam(model):
    """As in A3C: the workers share the optimizer's state too."""
    optimizer = Adam(model.parameters(), lr=0.01, eps=1e-2)
    for p in model.parameters():
        state = {"step": torch.zeros(()), "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        optimizer.state[p] = {key: value.share_memory_() for key, value in state.items()}
    return optimizer


def rate(updates):
    return 0.01 * 0.99**updates


def work(rank, engine, jobs, barrier):
    torch.set_num_threads(1)
    for mode, (shared, optimizer) in jobs.items():
        own = mlp(mode, seed=1 + rank)

        def schedule(updates, group=optimizer.param_groups[0]):
            group["lr"] = rate(updates)

        options = {"shared_model": shared, "max_grad_norm": 0.5, "scheduler": schedule}
        step = make_step(optimizer, own, mode=mode, engine=engine, **options)
        for turn in range(2 * TURNS):
            barrier.wait(PATIENCE)
            if turn % 2 == rank:
                assert step(mlp_loss(step, own, turn))
        barrier.wait(PATIENCE)
        if rank == 0:
            torch.testing.assert_close(shared.state_dict(), in_turns().state_dict(), rtol=0, atol=MODES[mode])
            assert all(state["step"] == 2 * TURNS for state in optimizer.state.values())
        barrier.wait(PATIENCE)
        for index in range(150):
            step(mlp_loss(step, own, 2 * index + rank))
        assert step.engine == engine


def plain_loss(model, index):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(index))
    return (model(x) - x[:, :3]).square().mean()


def in_turns():
    shared, workers = mlp(), [mlp(), mlp()]
    optimizer = Adam(shared.parameters(), eps=1e-2)
    for turn in range(2 * TURNS):
        own = workers[turn % 2]
        for p, grad in zip(
            shared.parameters(), torch.autograd.grad(plain_loss(own, turn), own.parameters()), strict=True
        ):
            p.grad = grad
        nn.utils.clip_grad_norm_(shared.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = rate(turn // 2)
        optimizer.step()
        own.load_state_dict(shared.state_dict())
    return shared


def main(method, engine):
    torch.set_num_threads(1)
    # The parent has used the engine before it forks.
    model = mlp()
    step = make_step(Adam(model.parameters()), model, mode="fp32", engine=engine)
    step(mlp_loss(step, model, 0))

    context = multiprocessing.get_context(method)
    jobs = {mode: (shared := mlp().share_memory(), shared_adam(shared)) for mode in MODES}
    barrier = context.Barrier(2)
    workers = [context.Process(target=work, args=(rank, engine, jobs, barrier), daemon=True) for rank in range(2)]
    for process in workers:
        process.start()
    for process in workers:
        process.join(PATIENCE)
        assert process.exitcode == 0
    for mode, (shared, _) in jobs.items():
        assert plain_loss(shared, 999) < plain_loss(mlp(), 999) / 5
        print(mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
