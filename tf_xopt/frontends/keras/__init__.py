"""The front end for one Keras model: `optimize_model` and `explain_model`."""
