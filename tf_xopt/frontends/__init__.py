"""The ways in from Python: `tf_xopt.function`, Keras models and `install`."""
