"""What has been released keeps working: its names, its module paths and the runs that it stored."""

import importlib.util
import json
import subprocess
import sys

import pytest

from minite.runs.folder import RunFolder

MODULES = """
_build _native adapters adapters.common adapters.slime adapters.trl adapters.verl atomic bench
bench.attention bench.clocks bench.gemm bench.layers bench.learning bench.outside bench.profiling
bench.race bench.rows bench.sampling bench.suites bench.trace bench.workbench checkpoint
checkpoint.behaviour checkpoint.calibration checkpoint.causes checkpoint.configs checkpoint.export
checkpoint.packed checkpoint.sources checkpoint.verify cli cli.analyze cli.bench cli.common cli.demo
cli.doctor cli.evaluate cli.export cli.gap cli.levers cli.plan cli.recipes cli.report cli.train data
data.examples data.hub data.json_values data.numbers data.order data.prompts data.records data.text
data.yaml_tree demo diagnosis diagnosis.alignment diagnosis.analysis diagnosis.dumps diagnosis.gap
diagnosis.histogram diagnosis.ladder diagnosis.plots diagnosis.report diagnosis.responses
diagnosis.traces diagnosis.transformers_learner distributed distributed.balance
distributed.checkpoints distributed.folder distributed.launch distributed.model distributed.packing
distributed.ranks distributed.shards distributed.watchdog doctor doctor.checks doctor.machine
doctor.plan errors evaluation evaluation.divergence evaluation.errors evaluation.intervals
evaluation.scores evaluation.tasks levers levers.corpus levers.distillation levers.sensitivity
levers.smoothing levers.warm_up model model.checkpoint model.config model.experts model.files
model.layouts model.model model.modules model.prepacked model.rope model.weights nn nn.calibration
nn.conversion nn.grouped nn.layer nn.linear nn.operators nn.projection objective packing
quantization recipe rewards rewards.answers rewards.conventions rewards.functions
rewards.math_answers rewards.worker sampler tensor_statistics training training.batches
training.checkpoints training.clock training.codes training.config training.folder training.heap
training.journal training.learner training.loop training.monitor training.optimizer training.resume
training.rollouts training.run training.schedule training.settings training.signals
training.trackers
"""
# Two ranks sum gradients in another order, so their run parts from next_step.json's at step 2.
# These are the figures of the release itself, resuming that run in one process.
AFTER_TWO_RANKS = {
    "reward": 0.0896875,
    "entropy": 5.448696861191402,
    "length": 7.875,
    "grad_norm": 1.4510366916656494,
}


@pytest.mark.parametrize("path", MODULES.split())
def test_a_released_module_path_imports(path):
    if path in ("adapters.slime", "adapters.trl", "adapters.verl"):  # These need their frameworks.
        assert importlib.util.find_spec(f"minite.{path}")
    else:
        assert importlib.import_module(f"minite.{path}")


def test_released_names_flags_and_settings_are_there(shared):
    command = [sys.executable, shared / "released/check_interface.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("run", ["one-process", "two-ranks"])
def test_a_stored_run_resumes_to_the_released_figures(run, stored, cli):
    status, _, errors = cli("train", "run.yaml", f"out={run}", "steps=3")
    assert status == 0 and "resuming from" in errors, errors
    expected = json.loads((stored / "next_step.json").read_text())
    if run == "two-ranks":
        expected |= AFTER_TWO_RANKS
    *earlier, last = RunFolder(run).read("metrics")
    assert len(earlier) == 2
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_the_stored_export_passes_verify(stored, cli):
    status, output, errors = cli("verify", "export", "--against", "one-process")
    assert status == 0, output + errors
