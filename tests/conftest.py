import jax

jax.config.update("jax_num_cpu_devices", 4)  # for the sharded path
