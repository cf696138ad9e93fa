"""Training of the shipped networks on a pool of basins. `python -m floodfan.pretraining` runs it."""
