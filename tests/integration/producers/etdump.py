"""Runs a small model in ExecuTorch, with and without XNNPACK: `python etdump.py FOLDER RUNS`.

Beside each ETDump it leaves the JSON that ExecuTorch's own `flatc` makes of it.
"""

import subprocess
import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from executorch.runtime import __file__ as runtime_file
from torch import nn

folder, package = Path(sys.argv[1]), Path(runtime_file).parents[1]
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(7200, 10), nn.LayerNorm(10)).eval()
inputs = (torch.randn(1, 3, 32, 32),)
for name, partitioners in ("portable", []), ("xnnpack", [XnnpackPartitioner()]):
    lowered = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=partitioners).to_executorch()
    program = Runtime.get().load_program(lowered.buffer, enable_etdump=True, debug_buffer_size=1 << 25)
    method = program.load_method("forward")
    for _ in range(int(sys.argv[2])):
        method.execute(inputs)
    program.write_etdump_result_to_file(str(dump := folder / f"{name}.etdp"), str(folder / "values.bin"))
    flags = "--json", "--strict-json", "--size-prefixed", "--raw-binary", "-o", folder
    schema = package / "devtools/etdump/etdump_schema_flatcc.fbs"
    subprocess.run([package / "data/bin/flatc", *flags, schema, "--", dump], check=True)
