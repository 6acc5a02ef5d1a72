"""Compares simulated digits with this CPU's, or with a record that `measure` wrote elsewhere.

Usage: python -m benchmarks.hardware [RECORD.json] [--set KEY=VALUE ...]
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.hardware.comparison import compare_networks, compare_sums, print_probes
from benchmarks.hardware.measure import measure

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("record", nargs="?", type=Path, help="default: measure this CPU now")
parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="as nnprec takes it")
options = parser.parse_args()

record = json.loads(options.record.read_text()) if options.record else measure("cpu")
gaps = compare_networks(record, options.set)
if "sums" in record:
    compare_sums(record, options.set)
    print_probes(record)
sys.exit(not all(gap.met for gap in gaps))
