"""Times each command on a task whose set is cached and whose results exist, so that only its own work counts.

pgdl-gan run DATA --task TASK --out OUT
python benchmarks/commands.py DATA TASK OUT
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def time_command(label: str, *arguments: object) -> None:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pgdl_gan", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    print(f"{time.perf_counter() - start:6.2f} s  {label}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "task", "out"):
        parser.add_argument(name)
    options = parser.parse_args()
    task, output_directory = (options.data, "--task", options.task), Path(options.out)
    with tempfile.TemporaryDirectory() as directory:
        temporary_directory = Path(directory)
        time_command("--help", "--help")
        time_command("run or report", "run", *task, "--out", output_directory)
        time_command(
            "score", "score", Path(options.data, "reference_data", options.task), output_directory, temporary_directory
        )
        time_command("compare", "compare", *task, "--out", output_directory, "--measure", "synthetic")
        time_command("calibrate", "calibrate", *task, "--out", output_directory)
        time_command(
            "calibrate CSV",
            "calibrate",
            output_directory / f"{options.task}.synthetic.fitted.csv",
            "--out",
            temporary_directory,
        )
        time_command("bundle", "bundle", *task, "--out", temporary_directory / "submission.zip")
        time_command(
            "bundle --competition", "bundle", *task, "--competition", "--out", temporary_directory / "competition.zip"
        )
        time_command("cache list", "cache", "list")
        time_command("cache export", "cache", "export", "--out", temporary_directory / "sets.zip")
        time_command(
            "cache import",
            "cache",
            "import",
            temporary_directory / "sets.zip",
            "--cache",
            temporary_directory / "cache",
        )


if __name__ == "__main__":
    main()
