"""The GPU table, occupancy, the roofline and the cost model. Standard library only, as the worker imports it."""
