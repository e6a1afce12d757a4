"""The autotuner: it times loops, keeps the measurements, learns from them and exports them."""
