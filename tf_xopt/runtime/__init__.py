"""TensorFlow's side of a run: traced functions as graphs and back, seeded generators, and devices."""
