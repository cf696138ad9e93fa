"""The models driven through a basin's record: its gaps, breaks and network, and the state that a run ends in."""
