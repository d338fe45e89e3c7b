"""Ray imports this in each new worker process, as RAY_preload_python_modules asks.

A worker prints to its log before it runs anything, so with a full disk no actor could be replaced.
"""

from ktray.cluster.log_output import lose_unwritable_output

lose_unwritable_output()
