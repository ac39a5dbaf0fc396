"""The built-in rewrites: source-to-source changes to a kernel file that need no model.

To add one, write a function that takes a `RewriteDraft` and makes its edits through `draft.editor`, or none where
it does not apply (`relax_atomics` in memory.py is a short example). To decline from deep inside, call `require`
before the first edit. analysis/ reads grids, loops, masks, pointers and integer expressions. List it in `REWRITES` in
catalogue.py, with a family from `FAMILIES` in records/run/strategy.py, and test it in tests/tools/rewrites/.
"""

from teco.tools.rewrites.catalogue import rewrites

__all__ = ["rewrites"]
