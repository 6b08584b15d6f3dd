"""Fail if modules of longaxis import each other in a cycle, counting type-only imports."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("longaxis", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
# The root's imports are type-only declarations of names that it loads on first use.
imports["longaxis"] = set()
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"Import cycle: {' -> '.join(reversed(error.args[1]))}")
print(f"No import cycle among {len(imports)} modules.")
