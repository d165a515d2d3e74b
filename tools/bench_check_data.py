"""CPU time and peak memory of check-data, by format and number of rows: python tools/bench_check_data.py [ROWS ...]"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.json
import pyarrow.parquet

# The command without the entry point, whose imports are the same at any size. Linux hands a parent's peak memory
# down to its child, so the child reads its own from /proc.
CHECK = """
import re, sys
from vla_rl.commands.check_data import run
(result,) = run(sys.argv[1:])
print(result["rows"], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def records(count):
    for n in range(count):
        yield {"question": f"A shop sells {n} pens a day, at {n % 97} cents each. " * 4, "answer": str(n), "id": n}


def write(path, count):
    if path.suffix == ".parquet":
        write(lines := path.with_name("lines.jsonl"), count)
        pyarrow.parquet.write_table(pyarrow.json.read_json(lines), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer", "id"])
            writer.writeheader()
            writer.writerows(records(count))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records(count))
        else:
            file.writelines(",["[not n] + json.dumps(record) for n, record in enumerate(records(count)))
            file.write("]")


def main():
    for suffix in ("jsonl", "json", "csv", "parquet"):
        for count in map(int, sys.argv[1:] or (100_000, 1_000_000)):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder) / f"rows.{suffix}", count)
                before = os.times()
                rows, peak = subprocess.check_output([sys.executable, "-c", CHECK, f"data.path={path}"]).split()
                after = os.times()
                seconds = after.children_user + after.children_system - before.children_user - before.children_system
                sizes = {"file_mb": round(path.stat().st_size / 1e6), "peak_mb": round(int(peak) * 1024 / 1e6)}
                print(json.dumps({"format": suffix, "rows": int(rows), "cpu_seconds": round(seconds, 1)} | sizes))


if __name__ == "__main__":
    main()
