"""The functions of minite.nn and the methods of Model are one calibration."""

import pytest
import torch

import minite

STATIC = "nvfp4,activation_outer=static"
TOKENS = [[5, 6, 7, 8]]


def test_a_model_calibrates_and_restores_as_drop_in_layers_do():
    model, inside, restored = (minite.Model.from_config("tiny", STATIC) for _ in range(3))
    model.calibrate(TOKENS)
    with minite.nn.calibrating(inside):
        inside.log_probs(TOKENS, [[0]])
    assert minite.nn.input_amax(inside) == model.input_amax
    minite.nn.load_input_amax(restored, model.input_amax)
    assert torch.equal(*(one.log_probs(TOKENS, TOKENS)[0] for one in (model, restored)))


def test_a_failed_calibration_leaves_no_scales():
    model = minite.Model.from_config("tiny", STATIC)
    model.calibrate(TOKENS)
    with pytest.raises(ValueError, match="token 9999"):
        model.calibrate([*TOKENS, [9999]], batch_tokens=4)
    assert model.needs_calibration
    with pytest.raises(ValueError, match="needs scales"):
        model.log_probs(TOKENS, TOKENS)
