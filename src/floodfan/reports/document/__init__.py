"""Word documents. `blocks.py` and `word.py` serve any document; `scheme.py` and its chapters are the scheme's."""
