"""Libraries' global random generators. Every fork would draw the same numbers from them.

After each fork, pytest seeds each generator with a number drawn from it. So tests get different numbers,
and a seed that was set outside makes them repeatable.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class _Generator(NamedTuple):
    #: Its name in its module.
    name: str
    draw: Callable[[Any], bytes]
    seed: Callable[[Any, bytes], object]


def _standard(name: str) -> _Generator:
    return _Generator(
        name, lambda it: it.randbytes(16), lambda it, seed: it.seed(int.from_bytes(seed, "big"))
    )


def _seed_numpy(generator: Any, seed: bytes) -> None:
    sys.modules["numpy.random.mtrand"].seed(memoryview(seed).cast("I").tolist())


def _draw_from_torch(generator: Any) -> bytes:
    return bytes(sys.modules["torch"].randint(256, (7,), generator=generator, device="cpu").tolist())


_GENERATORS = {
    "random": _standard("_inst"),
    "factory.random": _standard("randgen"),
    "faker.generator": _standard("random"),
    "mimesis.random": _standard("random"),
    "model_bakery.random_gen": _standard("baker_random"),
    "numpy.random.mtrand": _Generator("_rand", lambda it: it.bytes(16), _seed_numpy),
    "torch": _Generator(
        "default_generator", _draw_from_torch, lambda it, seed: it.manual_seed(int.from_bytes(seed, "big"))
    ),
}


def _loaded() -> dict[str, Any]:
    """A project may have a module of one of these names, or a mock in its place."""
    modules = ((name, sys.modules.get(name)) for name in _GENERATORS)
    found = {name: vars(it).get(_GENERATORS[name].name) for name, it in modules if type(it) is type(sys)}
    return {name: it for name, it in found.items() if hasattr(it, "seed") and not callable(it)}


def move_on() -> dict[str, bytes]:
    """Give every generator a new seed. Returns the seeds, by module."""
    seeds = {name: _GENERATORS[name].draw(generator) for name, generator in _loaded().items()}
    reseed(seeds)
    return seeds


def reseed(seeds: Mapping[str, bytes]) -> None:
    for name, generator in _loaded().items():
        if name in seeds:
            _GENERATORS[name].seed(generator, seeds[name])
