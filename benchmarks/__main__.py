"""The benchmarks of docs/methods/benchmarks.md, each part in a process of its own.

pip install ".[benchmarks]"
python benchmarks [commands] [simulation] [sampling] [grading] [c45] [reservoir_routing] [release_plans]
                  [http_routes] [console] [province]
"""

import subprocess
import sys
from pathlib import Path

PARTS = (
    "commands",
    "simulation",
    "sampling",
    "grading",
    "c45",
    "reservoir_routing",
    "release_plans",
    "http_routes",
    "console",
    "province",
)

for part in sys.argv[1:] or PARTS:
    print(f"\n## {part}\n", flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(f"{part}.py")], check=True)
