"""Runs a plan on the replicas of a `tf.distribute` strategy, with TensorFlow's own collectives.

`replicas.py` reads the strategy. `copies.py` gives each of this worker's replicas its copy of the graph, and
`collectives.py` spells out their exchanges. Before each call, `handshake.py` compares the workers' plans by
what `digests.py` makes of them, and `calls.py` makes the call.
"""
