"""What the processes that live through the whole soak hold, over time."""

import statistics
from collections import defaultdict


class Footprint:
    def __init__(self, processes):
        """`processes` are by name."""
        self._processes = processes
        self._samples = defaultdict(list)

    def sample(self):
        for name, process in self._processes.items():
            memory = process.memory_info()
            # Mapped files are left out: the kernel takes their pages back and forth as other programs need room.
            self._samples[name, "MiB"].append((memory.rss - memory.shared) / 2**20)
            self._samples[name, "files"].append(process.num_fds())
            self._samples[name, "threads"].append(process.num_threads())

    def ends(self):
        """{(name, unit): (after the warm-up, at the end)}: the medians of the second and the last quarter."""
        return {
            key: (
                statistics.median(values[len(values) // 4 : len(values) // 2]),
                statistics.median(values[-len(values) // 4 :]),
            )
            for key, values in self._samples.items()
        }
