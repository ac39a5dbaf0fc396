"""One optimise run. Read optimize.py, then run.py, beam_search.py and finishing/."""
