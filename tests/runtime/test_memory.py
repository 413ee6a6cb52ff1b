import itertools
import random

from fusion_backend.native import place
from fusion_backend.runtime.memory import ALIGNMENT


def test_no_two_live_buffers_overlap():
    generator = random.Random(0)
    for _ in range(200):
        sizes = {slot: generator.choice([0, 1, 64, 100, 4096]) for slot in range(30)}
        steps = [generator.sample(range(max(0, n - 6), n + 3), 3) for n in range(30)]
        places = place(sizes, steps, 0)
        lives = {s: [n for n, step in enumerate(steps) if s in step] for s in places}
        assert places.keys() == sizes.keys() & set(itertools.chain(*steps))
        assert all(offset % ALIGNMENT == 0 for offset, _ in places.values())
        for a, b in itertools.combinations(places, 2):
            if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]:
                start = max(places[a][0], places[b][0])
                assert start >= min(places[a][0] + sizes[a], places[b][0] + sizes[b])


def test_a_chain_needs_two_buffers():
    places = place(dict.fromkeys(range(50), 1024), [(n, n + 1) for n in range(49)], 0)
    assert {offset for offset, _ in places.values()} == {0, 1024}
