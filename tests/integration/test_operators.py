"""`record --operators`, with a program that makes it hard."""

import importlib.util
import sys

from tests.program import run


def test_record_survives_forks_and_an_exit_inside_the_window_and_prints_nothing_of_kinetos(missing, tmp_path):
    if not importlib.util.find_spec("torch"):
        missing("needs torch")
    source = """
import os, sys, threading, torch
torch.set_num_threads(1)
class Model(torch.nn.Linear):
    def forward(self, x, act=lambda: None):
        return act(), x + super().forward(x)
model, x = Model(3, 3), torch.ones(3)
model(x), model(x)
for fork in os.fork, lambda: model(x, os.fork)[0]:
    if not (child := fork()):
        model(x)
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
entered = threading.Event()
threading.Thread(target=model, args=[x, lambda: (entered.set(), threading.Event().wait())], daemon=True).start()
entered.wait()
sys.exit(3)
"""
    options = "--no-armnn", "--auto", "--operators", "--store", tmp_path, "--network", "Model (operators)"
    done = run("record", *options, "--", sys.executable, "-c", source, status=3)
    assert "aten::add" in done.stdout
    assert "profiler_start" not in done.stderr
