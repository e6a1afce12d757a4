"""Runs a plan on the replicas of a `tf.distribute` strategy, with TensorFlow's own collectives.

`replicas.py` reads the strategy. `copies.py` gives each of this worker's replicas its copy of the graph, and
`collectives.py` spells out their exchanges. Before each call, `handshake.py` compares the workers' plans by
what `digests.py` makes of them, and their inputs by `samples.py`. `calls.py` makes the call, and
`watchdog.py` ends it if a worker is lost.
"""
