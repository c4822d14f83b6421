"""Files, devices and progress output."""

import os

# By default an idle thread of GNU OpenMP spins for milliseconds. When other processes compete for the cores,
# it then occupies the core that the thread it waits for needs, and training runs several times slower. The
# runtime reads this variable once, when torch is imported, which `import micl` precedes. A count of 1,000
# would cost 20% on an idle machine.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
