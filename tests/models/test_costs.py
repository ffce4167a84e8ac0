"""Pretrained models have the costs that they are known to have."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import layerscope
from tests import reports
from tests.models import programs


def totals(path):
    return [network["efficiency"]["total"]["flops"] for network in reports.of(path)["networks"]]


def test_resnet_50_is_8_2_gflop(tmp_path):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    client = layerscope.connect(path := tmp_path / "run.bin")
    with client, torch.inference_mode(), layerscope.torch.instrument(model, client=client):
        model(torch.zeros(1, 3, 224, 224))
    assert totals(path) == [pytest.approx(8.2e9, rel=0.005)]


def test_a_bert_its_export_and_its_quantised_export_agree(tmp_path):
    model, ids = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), np.ones((2, 48), int)
    with layerscope.connect(path := tmp_path / "run.bin") as client, torch.no_grad():
        with layerscope.torch.instrument(model, client=client):
            model(torch.tensor(ids))
        for name in "model", "model_quantized":
            file = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
            session = layerscope.onnxruntime.InferenceSession(file, client=client, profile_runs=1)
            session.run(None, {each.name: ids for each in session.get_inputs()})
    first, *others = totals(path)
    assert others == [pytest.approx(first, rel=0.02)] * 2


def test_a_decoders_estimates_are_what_counting_every_step_gives(tmp_path, monkeypatch):
    model = programs.gpt()
    with layerscope.connect(path := tmp_path / "run.bin") as client, torch.no_grad():
        for name in "estimated", "counted":
            with layerscope.torch.instrument(model, client=client, name=name):
                model.generate(programs.ids(1, 33), max_new_tokens=12, min_new_tokens=12)
            monkeypatch.setattr("layerscope.torch._costs._FIRST_OF_A_FORM", 20)
    estimated, counted = reports.of(path)["networks"]
    assert [each["efficiency"]["total"]["estimated"] for each in (estimated, counted)] == [True, False]
    for field in "flops", "bytes":
        assert [layer[field] for layer in estimated["layers"]] == [layer[field] for layer in counted["layers"]]
    prefill, decode = (phase["efficiency"]["total"]["flops"] for phase in estimated["generation"]["phases"])
    assert (prefill, decode / 11) == (pytest.approx(2.93e9, rel=0.01), pytest.approx(163e6, rel=0.01))
    memory = estimated["memory"]
    assert (memory["total"]["parameters"], memory["cache_bytes_per_token"]) == (81_912_576, 6 * 2 * 768 * 4)
