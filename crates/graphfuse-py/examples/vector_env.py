"""Many environments in which balls bounce in a box. Each starts afresh once its first ball is at rest, or time is up.

It runs them once with plain PyTorch and once with graphfuse, compares the results, and prints both times. On a GPU each
step is one graph.
"""

import time
from collections.abc import Callable
from typing import Any

import graphfuse
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
ENVIRONMENTS, BALLS, STEPS = 16_384 if ON_GPU else 256, 8, 300


class World:
    def __init__(self) -> None:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            # Each environment has its own first positions. All share the first velocities, and values for the rest.
            self.start: list[Any] = [torch.rand(ENVIRONMENTS, BALLS, 3), torch.randn(BALLS, 3), 0, 0, 0.0, False]
            self.state = [
                self.start[0].clone(),
                self.start[1].repeat(ENVIRONMENTS, 1, 1),
                torch.zeros(ENVIRONMENTS, BALLS, dtype=torch.int32),
                torch.zeros(ENVIRONMENTS, dtype=torch.int64),
                torch.zeros(ENVIRONMENTS),
                torch.zeros(ENVIRONMENTS, BALLS, dtype=torch.bool),
            ]
            self.last = [torch.zeros_like(it) for it in self.state]
            self.limit, self.episodes = torch.randint(20, 80, [ENVIRONMENTS]), torch.zeros((), dtype=torch.int64)

    def advance(self) -> torch.Tensor:
        """Tells which episodes have ended."""
        position, velocity, bounces, age, reward, has_landed = self.state
        velocity[..., 2] -= 0.2
        position += 0.02 * velocity
        hits = (position < 0) | (position > 1)
        velocity.copy_(torch.where(hits, -0.6 * velocity, velocity))
        position.clamp_(0, 1)
        bounces += hits.any(2)
        has_landed |= hits[..., 2]
        reward += position[:, 0, 2]
        done: torch.Tensor = (bounces[:, 0] > 5) | (age.add_(1) >= self.limit)
        self.episodes += done.sum()
        return done


def plain(world: World) -> Callable[[], None]:
    def step() -> None:
        done = world.advance()
        torch._foreach_copy_(world.last, world.state)
        for it, start in zip(world.state, world.start):
            mask = done.view(-1, *[1] * (it.dim() - 1))
            torch.where(mask, start, it, out=it) if torch.is_tensor(start) else it.masked_fill_(mask, start)

    return step


def fused(world: World) -> Callable[[], None]:
    keep = graphfuse.Batch().copy(world.last, world.state)
    reset = graphfuse.BlockCopy(world.state, source=world.start)

    def step() -> None:
        done = world.advance()
        keep.run()
        reset.where(done)

    return step


def run(step: Callable[[], None]) -> float:
    """Microseconds a step."""
    step()
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    wait()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    wait()
    return (time.perf_counter() - start) / STEPS * 1e6


def main() -> None:
    expected, found = World(), World()
    theirs, ours = run(plain(expected)), run(fused(found))
    assert all(map(torch.equal, expected.state + expected.last, found.state + found.last))
    assert expected.episodes == found.episodes > ENVIRONMENTS
    print(f"{found.episodes} episodes of {ENVIRONMENTS} environments on {DEVICE} leave the same state")
    print(f"a step takes {theirs:.0f} µs with PyTorch, and {ours:.0f} µs with graphfuse")


if __name__ == "__main__":
    main()
