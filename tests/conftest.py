import gc
import os

import jax

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers of pytest-xdist, which already fill the cores
jax.config.update("jax_num_cpu_devices", 4)  # for the sharded path
gc.set_threshold(100_000, 50, 100)  # tracing makes many objects that live long
