import sys
from pathlib import Path

# For parties.py here, and for cluster.py, with which the benchmarks set up real federations too.
sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2] / "benchmarks")]
