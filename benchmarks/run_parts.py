"""The command line of the benchmarks that have several parts, each of which gives a table."""

import argparse
import warnings
from pathlib import Path

import feduq


def run_parts(description, parts, repeats):
    """Call the parts that the command line names, or else all, with the data's folder and the number of repeats."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(by_name))
    parser.add_argument("--repeats", type=int, default=repeats)
    options = parser.parse_args()
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in options.parts:
        print(f"{name}\n{by_name[name](options.data, options.repeats).round(4).to_string()}\n", flush=True)
