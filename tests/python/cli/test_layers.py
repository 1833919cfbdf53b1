"""The command line depends on the packages beside it, and they do not depend on it."""

import subprocess
import sys

WITHOUT_THE_COMMAND = """
import sys

sys.modules["skiptile.cli"] = None  # makes importing it fail

import skiptile.bench.plot, skiptile.bench.report, skiptile.demo, skiptile.pruning
"""


def test_bench_demo_and_pruning_import_without_cli():
    subprocess.run([sys.executable, "-c", WITHOUT_THE_COMMAND], check=True)
